"""What the library does with the values of a run, whatever their type."""
