"""Runs graphs on the workers of a Dask cluster."""
