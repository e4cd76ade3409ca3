"""The driver that every way of compiling shares."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilewright.backends.cuda import best_target
from tilewright.backends.registry import backend_for
from tilewright.database.files import PathLike, database_path, output_path
from tilewright.database.store import Store
from tilewright.frontends.models import PLAIN, Reading, Shapes
from tilewright.frontends.sources import WorkloadSource
from tilewright.ir.allowance import Allowance
from tilewright.ir.errors import SpecError, TargetError, UnsupportedError, quote
from tilewright.ir.graph import Graph
from tilewright.runtime.cuda import open_gpu
from tilewright.schedules.key import Key, Setting
from tilewright.targets.gpus import GPUS, GpuTarget
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CpuTarget

from .common_formats import with_common_formats
from .first_use import proven
from .given import read_schedule, with_given
from .lookup import Choice, across_threads, look_up
from .misses import record_miss, refuse_miss
from .model import Model
from .offload import model_for
from .precision.plannable import Plannable
from .precision.request import Lowered, Precision
from .program import Program, keys_of
from .tasks import read_sources


@dataclass(frozen=True)
class Compiler:
    """The options of one compilation, and the steps from a graph or a workload to its schedules."""

    setting: Setting
    is_cache_given: bool
    db: PathLike | None
    strict: bool
    misses: PathLike | None
    allowance: Allowance
    precision: Precision
    are_threads_given: bool = True
    shares_weights: bool = False
    """Whether models for other shapes may follow, which should read the same packed weights."""
    former_threads: int | None = None
    """Another number of threads whose winners count as this one's, if there are none of its own."""
    schedule: Mapping[str, Any] | None = None
    """What the user gave in place of the database's schedules."""
    reading: Reading = PLAIN

    @staticmethod
    def of(
        db: PathLike | None = None,
        target: str | None = None,
        *,
        threads: int | None = None,
        cache: str | None = None,
        objective: str | None = None,
        max_workspace: int | str | None = None,
        strict: bool = False,
        record_misses: PathLike | None = None,
        fast: bool = False,
        blas: bool = False,
        precision: str | None = None,
        samples: Iterable[object] | None = None,
        tolerance: float | None = None,
    ) -> "Compiler":
        setting = Setting.resolve(target, threads, cache, objective, max_workspace)
        allowance = Allowance(bool(fast), bool(blas))
        asked = Precision.of(precision, samples, db, tolerance)
        return Compiler(setting, cache is not None, db, strict, record_misses, allowance, asked, threads is not None)

    def given(self, schedule: object = None, fallback: bool = False, function: str | None = None) -> "Compiler":
        knobs = None if schedule is None else read_schedule(schedule)
        return replace(self, schedule=knobs, reading=Reading.of(function, fallback, self.setting.threads))

    @property
    def for_many_shapes(self) -> "Compiler":
        return replace(self, shares_weights=True)

    def following(self, threads: int) -> "Compiler":
        """On the threads that a framework is set to use. What was tuned for the default number is still found."""
        setting = replace(self.setting, threads=min(threads, MAX_THREADS))
        is_other = isinstance(setting.target, CpuTarget) and setting != self.setting
        return replace(self, setting=setting, former_threads=self.setting.threads) if is_other else self

    def on_the_gpu(self) -> "Compiler":
        """For the newest target that this machine's GPU runs, unless the user has named one for a GPU."""
        if isinstance(self.setting.target, GpuTarget):
            return self
        if not (target := best_target(open_gpu())):
            raise TargetError(f"this GPU is older than {GPUS[0]}")
        return replace(self, setting=replace(self.setting, target=target, threads=1))

    def settings_for(self, recorded_threads: Sequence[int]) -> list[Setting]:
        """Unless the user says otherwise, a recorded call runs on the threads that its library had."""
        counts = () if self.are_threads_given else recorded_threads
        return [replace(self.setting, threads=count) for count in counts] or [self.setting]

    def choose(self, source: WorkloadSource, shapes: Shapes | None = None, inputs: object = None) -> Choice:
        self.precision.refuse_without_model()
        workloads = list(read_sources(source, shapes, inputs, allowance=self.allowance).counts)
        if len(workloads) != 1:
            raise SpecError(f"compile takes one workload, but {quote(source)} has {len(workloads)}; give one spec")
        return self.look_up([Key(workloads[0], self.setting)])[0]

    def optimised(self, graph: Graph) -> Lowered:
        self.precision.refuse_idle_samples()
        return self.precision.optimise(self.plannable(graph), self.strict)

    def plannable(self, graph: Graph) -> Plannable:
        return Plannable(graph, self.setting, self.allowance)

    def program(self, graph: Graph) -> Program:
        if graph.symbols and not isinstance(self.setting.target, CpuTarget):
            raise UnsupportedError(f"code for {self.setting.target} has fixed shapes; give each size one value")
        if (graph.controls or graph.updates) and not isinstance(self.setting.target, CpuTarget):
            raise UnsupportedError(
                f"code for {self.setting.target} is one straight run of kernels; loops, branches, recurrent layers, "
                "random numbers, sizes that follow from values, changes to inputs and fallback need a CPU"
            )
        return self.scheduled(self.optimised(graph))

    def scheduled(self, lowered: Lowered) -> Program:
        graph, notes, _ = lowered
        keys = keys_of(graph, self.setting, self.is_cache_given)
        choices = dict(zip(keys, self.look_up(list(keys.values()), graph.digest), strict=True))
        if self.shares_weights and self.schedule is None:
            with Store.for_reading(database_path(self.db), missing_ok=True) as store:
                common = with_common_formats(graph, choices, partial(look_up, store))
            choices = dict(zip(common, proven(list(common.values())), strict=True))
        return Program(graph, choices, self.setting, notes)

    def model(self, graph: Graph, name: str) -> Model:
        return model_for(self.program(graph), name)

    def find(self, keys: Sequence[Key], model: str = "") -> list[Choice]:
        for key in keys:
            backend_for(key.setting.target).accept(key.workload)
        with Store.for_reading(database_path(self.db), missing_ok=True) as store:
            choices = [look_up(store, key, model) for key in keys]
            if threads := self.former_threads:
                choices = [across_threads(store, each, threads, model) if each.is_miss else each for each in choices]
        return choices

    def look_up(self, keys: Sequence[Key], model: str = "") -> list[Choice]:
        """As `find`, but each miss is recorded or refused if the user asked for that, and checked if need be."""
        choices = self.find(keys, model)
        if self.schedule is not None:
            choices = with_given(choices, self.schedule, is_model=bool(model))
        if misses := self.misses or os.environ.get("TILEWRIGHT_RECORD_MISSES"):
            for choice in choices:
                record_miss(choice, output_path(misses))
        if self.strict:
            for choice in choices:
                refuse_miss(choice, sum(each.is_miss for each in choices) - 1)
        return proven(choices)
