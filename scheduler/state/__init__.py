"""A run's state apart from any plan: how it is taken at a safepoint, and resumed."""
