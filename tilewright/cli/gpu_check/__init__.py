"""`make gpu-check`: what to try in a few minutes on a GPU, and the report of how it went."""
