"""TensorFlow, JAX, Numba, Dask and dataflow on the same loops. Run with `make bench-peers`."""
