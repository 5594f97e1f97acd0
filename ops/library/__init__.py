"""The definitions of ops: NumPy's, Python's, SciPy's, our intrinsics, and users' own."""
