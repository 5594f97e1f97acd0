"""Samples a run's loops, and sends the events to their readers."""
