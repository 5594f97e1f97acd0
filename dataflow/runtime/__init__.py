"""Sessions and runs: what stands between the public API and the scheduler."""
