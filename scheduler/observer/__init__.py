"""Samples and stops the code that Python runs itself: libraries, `try` blocks, whole scripts."""
