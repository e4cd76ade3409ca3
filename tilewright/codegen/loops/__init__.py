"""The generator of loop nests on a CPU."""
