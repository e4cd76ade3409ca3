"""The generators of fused attention."""
