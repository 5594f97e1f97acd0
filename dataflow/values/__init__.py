"""What the library knows of the values that a run holds, by their types."""
