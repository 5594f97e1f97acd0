"""What an op is, and the kernels that ops call."""
