"""What is kept in files: values, checkpoints and graphs. Reading one never runs code from it."""
