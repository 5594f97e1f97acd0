"""Native frames: hot loops as machine code. Only a session with `native=True` imports this."""
