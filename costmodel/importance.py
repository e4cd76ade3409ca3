"""Which knobs made the difference among one workload's trials."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

MIN_TRIALS = 8


def knob_importance(schedules: Sequence[Mapping[str, Any]], times: Sequence[float]) -> dict[str, float]:
    """Fit a forest to the speeds, and return each knob's share of what it explains. Too few trials give nothing."""
    if len(schedules) < MIN_TRIALS:
        return {}
    names = sorted({name for schedule in schedules for name in schedule})
    columns = [_ranks([schedule.get(name) for schedule in schedules]) for name in names]
    forest = ExtraTreesRegressor(30, min_samples_leaf=2, random_state=0)
    forest.fit(np.transpose(columns), min(times) / np.array(times))
    return dict(zip(names, map(float, forest.feature_importances_), strict=True))


def _ranks(values: Sequence[Any]) -> list[int]:
    """Turn one knob's values into numbers that keep their order, whether they are integers, words or missing."""
    keys = [(value, "") if isinstance(value, int) else (0, str(value)) for value in values]
    order = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return [order[key] for key in keys]
