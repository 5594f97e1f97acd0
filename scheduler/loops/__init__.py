"""Runs generated loops in slices, and lets them reuse their buffers."""
