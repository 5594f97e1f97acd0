"""Writes chains of calls and whole loops as Python source."""
