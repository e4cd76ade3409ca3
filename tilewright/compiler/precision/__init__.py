"""Lowering a model's products and convolutions to a narrower precision.

`layers.py` finds what can be lowered, `plan.py` gives each layer a form, and `lowering.py` rewrites the graph to match.
`request.py` runs them in that order, with the static scales that `calibration.py` measures on a user's samples.
"""
