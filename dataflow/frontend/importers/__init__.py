"""Reads other frameworks' models as graphs. No code from a file runs."""
