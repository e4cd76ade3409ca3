"""Passes from graph to graph. `compiler/pipeline.py` lists them in order."""
