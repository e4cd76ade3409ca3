"""Reading what the searches of whole models found: their plans, and the front of speed against distance."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .queries import Filter, findings
from .records import Record
from .store import Store
from .tables import CASE, LAYER_CHOICES, PLANS

PLAN_COLUMNS = (
    *("name", "model", "target", "threads", "shapes", "flags"),
    *("seconds", "speedup", "distance", "worst", "samples", "on_front", "layers", "created"),
)


def cases(store: Store, where: Filter | None = None) -> list[list[Record]]:
    """The plans of each case, oldest first. New samples end a model's plans from older ones."""
    return by_case(findings(store, PLANS, where or Filter()))


def by_case(plans: Iterable[Record]) -> list[list[Record]]:
    grouped: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    for plan in plans:
        grouped[tuple(plan[name] for name in CASE if name != "source")].append(plan)
    return [[plan for plan in each if plan["source"] == each[-1]["source"]] for each in grouped.values()]


def front(plans: Sequence[Record]) -> list[Record]:
    """The plans of one case that are faster than all that are nearer, by rising distance."""
    kept: list[Record] = []
    for plan in sorted(plans, key=lambda plan: (plan["distance"], plan["ratio"])):
        if not kept or plan["ratio"] < kept[-1]["ratio"]:
            kept.append(plan)
    return kept


def fastest_within(plans: Sequence[Record], tolerance: float = math.inf) -> Record | None:
    return next((plan for plan in reversed(front(plans)) if plan["distance"] <= tolerance), None)


def of_case(store: Store, case: Record) -> list[Record]:
    return store.findings(PLANS, **{name: case[name] for name in CASE})


def layer_choices(store: Store, plan: Record) -> list[Record]:
    """Every choice that was measured for a layer, in the case that this plan belongs to."""
    return store.findings(LAYER_CHOICES, **{name: plan[name] for name in CASE})


def listed(store: Store, where: Filter) -> list[Record]:
    """The plans as users see them: case by case, and by rising distance."""
    rows = []
    for plans in cases(store, where):
        best = front(plans)
        for plan in sorted(plans, key=lambda plan: plan["distance"]):
            derived = {"speedup": 1 / plan["ratio"] if plan["ratio"] > 0 else None, "on_front": plan in best}
            rows.append({name: (plan | derived)[name] for name in PLAN_COLUMNS})
    return rows
