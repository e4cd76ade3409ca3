"""Choosing how each layer of a model runs: at what precision, and in which arrangement.

`layers.py` finds the layers. A plan (`plan.py`) gives each a choice, by the rules for a precision (`rules.py`) or as a
search stored it (`stored.py`). `lowering.py` and `arranging.py` rewrite the graph to match, with the static scales that
`calibration.py` measures on a user's samples. `request.py` runs them in that order.
"""
