"""Passes from one graph to another."""
