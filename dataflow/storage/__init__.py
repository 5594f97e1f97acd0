"""What is kept in files: values, graphs and checkpoints. Reading one never runs code from it."""
