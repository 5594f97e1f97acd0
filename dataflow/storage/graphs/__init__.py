"""Our own `.dfg` files."""
