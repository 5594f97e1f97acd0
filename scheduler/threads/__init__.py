"""The pool, the time slices on it, and the settings that threads share."""
