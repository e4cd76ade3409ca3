"""The generator of block programs on a CPU."""
