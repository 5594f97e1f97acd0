"""From the source of a `@df.function` to a graph, without running any of it."""
