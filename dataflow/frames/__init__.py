"""What a lowered graph's frames are, and how they relate."""
