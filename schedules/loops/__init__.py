"""Loop nests on a CPU."""
