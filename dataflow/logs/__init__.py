"""Reads logs: our own events, and other programs' records of a number that should converge."""
