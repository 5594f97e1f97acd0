"""Runs a graph: fusion, the token propagator, the thread pool and event emission."""
