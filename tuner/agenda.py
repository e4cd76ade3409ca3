"""What a campaign is asked to tune: the keys of some sources, each under the setting that it will be looked up with."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from time import monotonic
from typing import Any

from tilewright.backends.registry import device_for, space_for
from tilewright.compiler.precision.plannable import Plannable
from tilewright.compiler.precision.request import Precision
from tilewright.compiler.program import keys_of
from tilewright.compiler.tasks import tally_of
from tilewright.frontends.sources import ModelGraph
from tilewright.frontends.tally import Missed, Tally
from tilewright.ir.allowance import Allowance
from tilewright.ir.errors import Error
from tilewright.ir.matmul import Matmul
from tilewright.ir.workload import Workload
from tilewright.measure.runner import check_memory
from tilewright.runtime.blas import for_library_calls
from tilewright.schedules.key import Key, Setting


@dataclass(frozen=True, eq=False)
class Agenda:
    contents: Sequence[ModelGraph | Tally]
    given: Mapping[str, Any]
    """The parts of the setting that the user named."""
    precision: Precision
    allowance: Allowance

    @cached_property
    def setting(self) -> Setting:
        return Setting.resolve(**self.given)

    @cached_property
    def models(self) -> list[tuple[str, Plannable]]:
        graphs = (each for each in self.contents if isinstance(each, ModelGraph))
        return [(source.name, Plannable(graph, self.setting, self.allowance)) for source, graph in graphs]

    def read(self, measures: bool, checked_until: float) -> tuple[Tally, list[Key]]:
        """The workloads and their keys. Those of a model follow from the plan that is stored for it now."""
        by_graph = {id(model.given): model for _, model in self.models}
        tally = tally_of(self.contents, self.allowance, lambda x: self.precision.optimise(by_graph[id(x)]).graph)
        setting, given = self.setting, self.given
        models = [keys_of(graph, setting, "cache" in given) for _, graph in tally.models]
        for key in (key for keys in models for key in keys.values()):
            space_for(key)  # A model cannot do without a kernel, so one that cannot meet the goal is an error.

        @cache
        def as_missed(missed: Missed) -> Setting:
            return Setting.resolve(**{**missed._asdict(), **given})

        def settings_of(workload: Workload) -> list[Setting]:
            """A recorded miss is tuned as it was missed, except where the caller says otherwise."""
            missed = sorted(tally.missed_with.get(workload, ()), key=str)
            in_models = [keys[workload].setting for keys in models if workload in keys]
            # A recorded call is tuned for the threads that its library had. A program may hold its library to fewer
            # threads than the caller asks for, so those counts are tuned as well.
            recorded = tally.recorded_threads(workload)
            if recorded and "threads" in given:
                recorded = [*(count for count in recorded if count < setting.threads), setting.threads]
            as_recorded = [replace(setting, threads=count) for count in recorded]
            return [*map(as_missed, missed), *in_models, *as_recorded] or [setting]

        return tally, usable_keys(tally, settings_of, measures, checked_until)


def usable_keys(
    tally: Tally, settings_of: Callable[[Workload], list[Setting]], measures: bool = True, until: float = math.inf
) -> list[Key]:
    """The keys that pass `check_key`. The others join the tally's skipped calls.

    Once one key has passed and the clock has reached `until`, the rest are given unchecked.
    """
    keys: list[Key] = []
    errors = []
    for workload in tally.counts:
        for setting in dict.fromkeys(settings_of(workload)):
            key = Key(workload, setting)
            try:
                if not keys or monotonic() < until:
                    check_key(key, measures)
                keys.append(key)
            except Error as error:
                errors.append(error)
                tally.skip_workload(workload, str(error))
    if not keys:
        raise errors[0] if errors else Error("; ".join(["the sources name no workloads", *tally.notes()]))
    return keys


def check_key(key: Key, measures: bool) -> None:
    """Raise an `Error` unless the key can be compiled and, if this machine `measures`, also run here."""
    space_for(key)
    if measures:
        device_for(key.setting.target)
        if not key.workload.symbols:  # A range is measured at fixed sizes, which are checked in their turn.
            check_memory(key)
        if isinstance(key.workload, Matmul) and key.workload.blas:
            for_library_calls()
