"""Says whether loops will end. It knows a run by its events alone."""
