"""What differs between two databases, or between two moments of one."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import Any, TypeAlias

from . import queries
from .records import Record, key_and_goal
from .store import Store
from .tables import CASE, MODEL_TIMES

CHANGE_COLUMNS = ("workload", "target", "threads", "cache", "old_seconds", "new_seconds", "speedup", "change")
REGRESSIONS = ("slower", "lost")
THRESHOLD = 0.1
"""Times from two nights differ by some percent with no change at all, even as ratios to the anchor."""

Results: TypeAlias = Mapping[tuple[Any, ...], Record]
"""Winners and models by what they are about. Each has its `seconds`, and a `ratio` that does not drift with them."""


def results(store: Store, where: queries.Filter, before: str | date | None = None) -> Results:
    """The measured winners and the timed models, as they are now or as they were before some moment."""
    winners = queries.winners(store, where) if before is None else queries.winners_before(store, where, before)
    found = {key_and_goal(row): row for row in winners if row["ratio"]}
    until = None if before is None else queries.start_of(before)
    for row in queries.findings(store, MODEL_TIMES, replace(where, until=until)):
        if row["default_seconds"] > 0:
            case = (*(row[name] for name in CASE if name != "source"), row["tolerance"])
            shown = {"workload": f"{row['name']} {row['flags']}".strip(), "cache": "", "anchor_version": None}
            found[case] = row | shown | {"ratio": row["seconds"] / row["default_seconds"], "code_hash": None}
    return found


def changes(old: Results, new: Results, threshold: float = THRESHOLD) -> list[Record]:
    """A row for each winner and model, the worst first."""
    # An export has no times of models, so only a kernel's winner can be lost.
    subjects = [subject for subject, row in {**old, **new}.items() if subject in new or "key" in row]
    rows = [_change(old.get(subject), new.get(subject), threshold) for subject in subjects]
    return sorted(rows, key=lambda row: (row["change"] not in REGRESSIONS, row["speedup"] or 1, row["workload"]))


def _change(old: Record | None, new: Record | None, threshold: float) -> Record:
    speedup, change = None, "lost" if new is None else "new"
    if old and new:
        measure = "ratio" if old["anchor_version"] == new["anchor_version"] else "seconds"
        is_same_code = old["code_hash"] and old["code_hash"] == new["code_hash"]
        speedup = 1.0 if is_same_code else old[measure] / new[measure]
        change = "slower" if 1 / speedup > 1 + threshold else "faster" if speedup > 1 + threshold else "same"
    either = new or old or {}
    times = {"old_seconds": old and old["seconds"], "new_seconds": new and new["seconds"]}
    return {name: either[name] for name in CHANGE_COLUMNS[:4]} | times | {"speedup": speedup, "change": change}
