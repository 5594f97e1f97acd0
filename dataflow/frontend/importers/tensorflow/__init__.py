"""Frozen TensorFlow graphs, with their control-flow primitives as they are."""
