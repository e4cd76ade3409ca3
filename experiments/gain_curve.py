"""What a campaign had gained at each moment, and so whether it should have run longer."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from matplotlib.figure import Figure

from tilewright.database import queries
from tilewright.database.records import to_json
from tilewright.database.store import Store
from tilewright.ir.dtypes import Array

from .sections import Section
from .style import DEFAULT, INK, TUNED, styled

_UNITS = (("hours", 3600), ("minutes", 60))
_LONGEST_PAUSE = 120.0
"""A longer gap between two trials lies between two runs, and counts as this many seconds."""


@dataclass(frozen=True)
class GainCurve:
    seconds: Array
    """The time spent on tuning, over all runs, at each promotion and at the end."""
    gains: Array
    """The counted calls' time with the default schedules, over that with the winners of that moment."""

    @property
    def late_gain(self) -> float:
        """What the second half of the time added."""
        halfway = self.gains[np.searchsorted(self.seconds, self.seconds[-1] / 2, side="right") - 1]
        return float(self.gains[-1] / halfway - 1)


def gain_curve(store: Store, section: Section) -> GainCurve | None:
    """There is none for winners that came without their trials."""
    defaults = {x.winner["key"]: x.count * x.seconds * x.gain for x in section.entries if x.seconds}
    of_keys = "key IN (SELECT value FROM json_each(:keys))"
    parameters = {"keys": to_json(list(defaults)), **vars(section.goal)}
    trials = store.select(f"SELECT DISTINCT substr(created, 1, 19) AS created FROM trials WHERE {of_keys}", parameters)
    promotions = store.select(
        f"""SELECT key, created, ratio, default_ratio FROM promotions WHERE {of_keys} AND model = '' AND ratio > 0
            AND objective = :objective AND max_workspace IS :max_workspace ORDER BY created, id""",
        parameters,
    )
    if not trials or not promotions:
        return None
    promoted = _moments([row["created"] for row in promotions])
    moments = np.union1d(_moments([row["created"] for row in trials]), promoted)
    spent = np.concatenate([[0], np.cumsum(np.minimum(np.diff(moments), _LONGEST_PAUSE))])
    times, untuned = dict(defaults), sum(defaults.values())
    total, gains = untuned, [1.0]
    for row in promotions:
        seconds = defaults[row["key"]] / (queries.gain(row) or 1)
        total, times[row["key"]] = total + seconds - times[row["key"]], seconds
        gains.append(untuned / total)
    return GainCurve(np.array([0, *np.interp(promoted, moments, spent), spent[-1]]), np.array([*gains, gains[-1]]))


def gain_plot(curve: GainCurve) -> Figure:
    unit, seconds = next((each for each in _UNITS if curve.seconds[-1] >= 3 * each[1]), ("seconds", 1))
    with styled():
        figure = Figure(figsize=(9, 2.8))
        axes, times = figure.subplots(), curve.seconds / seconds
        axes.fill_between(times, 1, curve.gains, step="post", color=DEFAULT, alpha=0.4, linewidth=0)
        axes.step(times, curve.gains, where="post", color=TUNED)
        axes.axvline(times[-1] / 2, color=INK, linewidth=0.8, linestyle=":", label="half of the time")
        axes.set(xlabel=f"{unit} of tuning", ylabel="speed over the defaults'", xlim=(0, max(times[-1], 1)))
        axes.grid(axis="y")
        axes.legend(loc="lower right")
    return figure


def _moments(timestamps: Sequence[str]) -> Array:
    return np.array([datetime.fromisoformat(f"{each[:19]}Z").timestamp() for each in timestamps])
