"""The ways to a graph: tracing a function, converting its source, importing a model."""
