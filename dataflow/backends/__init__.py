"""Other places to run a graph's loops: as machine code, or on a cluster."""
