"""Translates the nodes of a graph into the IR, for the kinds of value that they get."""
