"""The default back end for array expressions: NumPy's own kernels, on blocks in the cache."""
