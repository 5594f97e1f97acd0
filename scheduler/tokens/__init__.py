"""Runs a graph of primitives by moving tagged tokens. It knows no threads."""
