"""The contraction generator's sources for narrow weights, and for activations that are quantised by block."""
