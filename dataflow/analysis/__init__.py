"""What can be known of a graph without running it: aliases, effects, frames and their exits."""
