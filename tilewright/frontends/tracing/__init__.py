"""NumPy code, traced into a graph."""
