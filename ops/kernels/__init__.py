"""Our own implementations of ops."""
