"""`tilewright.compile`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.backends.registry import backend_for
from tilewright.compiler.common_formats import with_common_formats
from tilewright.compiler.dynamic import Specialisations
from tilewright.compiler.kernel import Kernel
from tilewright.compiler.lookup import Choice, look_up, record_miss, refuse_miss
from tilewright.compiler.memory import set_aside, tidying
from tilewright.compiler.model import Model
from tilewright.compiler.offload import kernel_for, model_for
from tilewright.compiler.operands import checked_constants, name_arguments
from tilewright.compiler.pipeline import optimise
from tilewright.compiler.program import Program, keys_of
from tilewright.compiler.tasks import read_sources
from tilewright.database.files import PathLike, database_path, output_path
from tilewright.database.store import Store
from tilewright.frontends.models import ModelSource, Shapes, is_model, open_model, shapes_for
from tilewright.frontends.sources import WorkloadSource
from tilewright.ir.allowance import Allowance
from tilewright.ir.errors import GraphError, SpecError, quote
from tilewright.ir.graph import Graph
from tilewright.schedules.key import Key, Setting
from tilewright.targets.host import host_target
from tilewright.targets.limits import require_memory


def compile(
    source: WorkloadSource,
    *,
    shapes: Shapes | None = None,
    inputs: object = None,
    constants: Mapping[str, object] | None = None,
    db: PathLike | None = None,
    target: str | None = None,
    threads: int | None = None,
    cache: str | None = None,
    objective: str | None = None,
    max_workspace: int | str | None = None,
    strict: bool = False,
    record_misses: PathLike | None = None,
    fast: bool = False,
    blas: bool = False,
) -> Any:
    """Compile a workload or a model with its schedules from the tuning database. This never starts tuning.

    It gives a `Kernel` for a spec or a kernel, and otherwise a `Model`, or a `DynamicModel` while some sizes are open.

    Args:
        source: A spec such as `matmul:128x768x768:const:bias:relu`; a model from ONNX, MLIR, JAX or PyTorch;
            a function of NumPy arrays; or a kernel in `tilewright.language`.
        shapes: For a model, the shapes of its inputs or the values of its symbolic sizes, by name.
        inputs: Example inputs, which code needs, and which also give a model its shapes.
        constants: The weights of a `const` workload, or inputs of a model that are fixed for good. They are copied.
        db: A database or an export. By default `TILEWRIGHT_DB`, or a file in the user's data folder.
        target: A processor or a GPU, by default `host`. Code for another machine can be exported but not called.
        threads: By default, the cores that this process may use.
        cache: `hot` or `cold`, as it was tuned. By default hot, but cold for a model whose weights exceed the cache.
        objective: `latency` (the default), or `memory` for the least workspace.
        max_workspace: A cap on each kernel's workspace, in bytes or as in `"64K"`. No schedule over it is used.
        strict: Raise an error unless the database has every exact winner.
        record_misses: A shape list to append each missed workload to. By default `TILEWRIGHT_RECORD_MISSES`.
        fast: Allow algorithms that round differently, such as Winograd's, in every product and convolution.
        blas: Allow a product to be a call to NumPy's BLAS, where tuning found that faster.
    """
    compiler = Compiler.of(db, target, threads, cache, objective, max_workspace, strict, record_misses, fast, blas)
    if not is_model(source):
        return build(compiler.choose(source, shapes, inputs), {} if constants is None else constants)
    with tidying():
        return _compile_model(open_model(source, inputs, constants), shapes, inputs, compiler)


def _compile_model(model: ModelSource, shapes: Shapes | None, inputs: object, compiler: "Compiler") -> Any:
    given = shapes_for([model], shapes, inputs)
    if None in model.settle(given).values():
        return DynamicModel(model, given, compiler)
    compiled = compiler.model(model.specialise(given), model.name)
    if model.defaulted:
        compiled.overriding = Overrides(model, given, compiler).model_for
    return compiled


@dataclass(frozen=True)
class Compiler:
    setting: Setting
    is_cache_given: bool
    db: PathLike | None
    strict: bool
    misses: PathLike | None
    allowance: Allowance
    are_threads_given: bool = True
    shares_weights: bool = False
    """Whether models for other shapes may follow, which should read the same packed weights."""

    @staticmethod
    def of(
        db: PathLike | None = None,
        target: str | None = None,
        threads: int | None = None,
        cache: str | None = None,
        objective: str | None = None,
        max_workspace: int | str | None = None,
        strict: bool = False,
        record_misses: PathLike | None = None,
        fast: bool = False,
        blas: bool = False,
    ) -> "Compiler":
        setting = Setting.resolve(target, threads, cache, objective, max_workspace)
        allowance = Allowance(bool(fast), bool(blas))
        return Compiler(setting, cache is not None, db, strict, record_misses, allowance, threads is not None)

    @property
    def for_many_shapes(self) -> "Compiler":
        return replace(self, shares_weights=True)

    def settings_for(self, recorded_threads: Sequence[int]) -> list[Setting]:
        """Unless the user says otherwise, a recorded call runs on the threads that its library had."""
        counts = () if self.are_threads_given else recorded_threads
        return [replace(self.setting, threads=count) for count in counts] or [self.setting]

    def choose(self, source: WorkloadSource, shapes: Shapes | None = None, inputs: object = None) -> Choice:
        workloads = list(read_sources(source, shapes, inputs, allowance=self.allowance).counts)
        if len(workloads) != 1:
            raise SpecError(f"compile takes one workload, but {quote(source)} has {len(workloads)}; give one spec")
        return self.look_up([Key(workloads[0], self.setting)])[0]

    def program(self, graph: Graph) -> Program:
        graph = self.allowance.graph(optimise(graph))
        keys = keys_of(graph, self.setting, self.is_cache_given)
        choices = dict(zip(keys, self.look_up(list(keys.values()), graph.digest), strict=True))
        if self.shares_weights:
            with Store.for_reading(database_path(self.db), missing_ok=True) as store:
                choices = with_common_formats(graph, choices, partial(look_up, store))
        return Program(graph, choices, self.setting)

    def model(self, graph: Graph, name: str) -> Model:
        return model_for(self.program(graph), name)

    def look_up(self, keys: Sequence[Key], model: str = "") -> list[Choice]:
        for key in keys:
            backend_for(key.setting.target).accept(key.workload)
        with Store.for_reading(database_path(self.db), missing_ok=True) as store:
            choices = [look_up(store, key, model) for key in keys]
        for choice in choices if (misses := self.misses or os.environ.get("TILEWRIGHT_RECORD_MISSES")) else ():
            record_miss(choice, output_path(misses or ""))
        for choice in choices if self.strict else ():
            refuse_miss(choice, sum(each.is_miss for each in choices) - 1)
        return choices


def build(choice: Choice, constants: Mapping[str, object]) -> Kernel:
    workload = choice.key.workload
    if host_target().can_run(choice.key.setting.target):
        require_memory(workload.nbytes, f"running {workload}")
    return kernel_for(choice, checked_constants(workload, constants))


class Overrides:
    """The forms of a model in which some inputs that have defaults are ordinary inputs. Each compiles on first use."""

    def __init__(self, source: ModelSource, given: Shapes, compiler: Compiler) -> None:
        self._source, self._given, self._compiler = source, given, compiler
        self._models = Specialisations[DynamicModel]()
        set_aside(source.held_weights)

    def model_for(self, named: Mapping[str, Any]) -> "DynamicModel | None":
        """The model that takes a call's keywords, or None if they override no default."""
        names = frozenset(self._source.defaulted.keys() & named.keys())
        if not names:
            return None
        return self._models.get(names, lambda: DynamicModel(self._source.taking(names), self._given, self._compiler))


class DynamicModel:
    """A model with open sizes. It compiles on the first call with each set of shapes, and keeps the last 16."""

    def __init__(self, source: ModelSource, given: Shapes, compiler: Compiler) -> None:
        self._source, self._given, self._compiler = source, given, compiler.for_many_shapes
        self._models = Specialisations[Model]()
        self._overrides = Overrides(source, given, compiler)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named and (other := self._overrides.model_for(named)):
            return other(*arrays, **named)
        return self._for_call(arrays, named)(*arrays, **named)

    def for_shapes(self, shapes: Shapes) -> Model:
        source = self._source
        given = {**self._given, **shapes_for([source], shapes)}
        return self._models.get(
            tuple(source.settle(given).values()), lambda: self._compiler.model(source.specialise(given), source.name)
        )

    def explain(self) -> str:
        """For the shapes that were last used."""
        waiting = ", ".join(f"{name} {each}" for name, each in self._source.inputs.items())
        return (
            self._models.latest.explain() if self._models.latest else f"{self._source.name} waits for shapes: {waiting}"
        )

    def profile(self, /, *arrays: Any, rounds: int = 11, **named: Any) -> list[dict[str, Any]]:
        return self._for_call(arrays, named).profile(*arrays, rounds=rounds, **named)

    def export(self, path: PathLike, shared: bool = False) -> list[Path]:
        """For the shapes that were last used."""
        if not self._models.latest:
            raise GraphError(f"an export has fixed shapes; compile {self._source.name} with shapes=, or call it first")
        return self._models.latest.export(path, shared)

    def save(self, path: PathLike) -> Path:
        """For the shapes that were last used."""
        if not self._models.latest:
            raise GraphError(f"{self._source.name} has open sizes; give them in shapes=, or call it first")
        return self._models.latest.save(path)

    def __repr__(self) -> str:
        return f"<tilewright.DynamicModel {self._source.name}>"

    def _for_call(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> Model:
        names = list(self._source.inputs)
        inputs = {name: array for name, array in named.items() if name != "out" or name in names}
        given = name_arguments(self._source.name, names, arrays, inputs)
        shapes = {name: np.shape(given[name]) for name in self._source.inputs}
        return self._models.get(tuple(shapes.values()), lambda: self.for_shapes(shapes))
