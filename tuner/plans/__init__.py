"""The search of a whole model: a choice for each layer, under an error budget or among exact choices.

`options.py` says what each layer may change. `costs.py` measures the time and the error of each change, on models that
`workbench.py` builds and runs. `solver.py` finds the fastest mixture for a budget. `rounding.py` and `arrangement.py`
check those mixtures on the whole model, and store them. `campaign.py` runs them before the kernels are tuned, and
times the result afterwards.
"""
