"""Timing a whole model with other schedules for its heaviest kernels, and storing those that help as its overrides.

A kernel that wins alone may lose among its neighbours, which decide what it finds in each core's caches.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.backends.registry import device_for, space_for
from tilewright.compiler.lookup import Choice, look_up
from tilewright.compiler.model import Model
from tilewright.compiler.offload import model_for
from tilewright.compiler.program import Program
from tilewright.database.records import goal_columns
from tilewright.database.store import Store
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.graph import Graph
from tilewright.ir.interpreter import example_inputs
from tilewright.ir.units import show_seconds
from tilewright.ir.workload import Workload
from tilewright.measure.measurement import Measurement
from tilewright.measure.results import Timing
from tilewright.measure.timing import MIN_RACE_ROUNDS, Clock, Stopwatch, timed
from tilewright.measure.verdict import beats, relative_time
from tilewright.schedules.key import Key, Setting
from tilewright.schedules.knobs import Knobs

from .history import History

RUNNERS_UP = 3
LEAST_SHARE = 0.02
"""A kernel with less of the model's time could not gain enough to be told from noise."""
RACE_SECONDS = 0.6


def refine(
    graph: Graph,
    keys: Mapping[Workload, Key],
    setting: Setting,
    store: Store,
    until: float,
    inputs: Sequence[Array] = (),
) -> str:
    """It says what came of it. `until` is on the clock of `time.monotonic`. Without `inputs`, some are made up."""
    choices = {workload: look_up(store, key) for workload, key in keys.items()}
    if time.monotonic() > until or any(choice.is_miss for choice in choices.values()):
        return "not timed as a whole, since the time ran out first"
    arrays = inputs or list(example_inputs(graph).values())
    clock = Clock(device_for(setting.target).anchor(setting.threads))

    def build(chosen: Mapping[Workload, Choice]) -> Model:
        return model_for(Program(graph, chosen, setting), "the model")

    def race(models: Sequence[Model]) -> list[Timing]:
        return clock.race([Stopwatch(timed(lambda model=model: model(*arrays))) for model in models], RACE_SECONDS)  # type: ignore[misc]

    holder = build(choices)
    try:
        profile = holder.profile(*arrays, rounds=3)
    except OperandError as error:
        return f"not timed as a whole, since made-up inputs do not suit it: {error}"
    seconds, gain, changed = sum(row["seconds"] for row in profile), 1.0, 0
    by_spec = {str(workload): workload for workload in keys}
    for workload in (by_spec[row["workload"]] for row in profile if row["share"] >= LEAST_SHARE):
        choice, stored = choices[workload], look_up(store, keys[workload], graph.digest)
        rivals = _rivals(store, choice, stored.schedule)
        if time.monotonic() + 2 * RACE_SECONDS + seconds * (len(rivals) + 3) * (MIN_RACE_ROUNDS + 2) > until:
            break
        models = [build({**choices, workload: replace(choice, schedule=each)}) for each in rivals]
        timing, *others = race([holder, *models])
        best = min(range(len(rivals)), key=lambda at: relative_time(others[at].samples, timing.samples), default=None)
        if best is not None and beats(others[best], timing):
            timing, again = race([holder, models[best]])
            if beats(again, timing):
                gain, changed = gain * relative_time(timing.samples, again.samples), changed + 1
                holder, timing, choices[workload] = models[best], again, replace(choice, schedule=rivals[best])
        if choices[workload].schedule != stored.schedule:
            store_override(store, choices[workload], timing, graph.digest)
    overrides = "1 override" if changed == 1 else f"{changed} overrides"
    if changed > 0:
        overrides += f", for a gain of {gain - 1:.1%}"
    return f"{show_seconds(seconds / gain)} as a whole, with {overrides}"


def _rivals(store: Store, choice: Choice, override: Knobs) -> list[Knobs]:
    """The present override, the default, and the fastest others. Only verified schedules run in this process."""
    space = space_for(choice.key)
    times = History(store, choice.key, space).times()
    ranked = sorted((each for each in times if math.isfinite(times[each])), key=times.__getitem__)
    # How threads share a kernel decides where its neighbours find their data, so the best of each way competes.
    by_sharing = {each.sharing: each for each in reversed(ranked)}
    default = [space.default] if space.default in ranked else []
    rivals = dict.fromkeys(
        [override, *default, *ranked[: RUNNERS_UP + 1], *sorted(by_sharing.values(), key=ranked.index)[:3]]
    )
    return [each for each in rivals if each != choice.schedule]


def store_override(store: Store, choice: Choice, timing: Timing, digest: str) -> None:
    """Its times are the whole model's. One with the winner's own schedule ends an earlier override."""
    record = Measurement(choice.key, choice.schedule, None, timing).record(
        **goal_columns(choice.key),
        workspace_bytes=space_for(choice.key).plan(choice.schedule).workspace_bytes,
        default_ratio=None,
        trials=0,
        replaces="[]",
        model=digest,
    )
    store.add("promotions", [record])
