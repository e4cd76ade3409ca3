"""`tilewright.compile`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tilewright.compiler.binding import ShapeError
from tilewright.compiler.driver import Compiler
from tilewright.compiler.dynamic import Specialisations
from tilewright.compiler.kernel import Kernel
from tilewright.compiler.lookup import Choice
from tilewright.compiler.memory import set_aside, tidying
from tilewright.compiler.model import Model
from tilewright.compiler.offload import kernel_for
from tilewright.compiler.operands import checked_constants, name_arguments, shape_of
from tilewright.compiler.precision.samples import SampleError
from tilewright.database.files import PathLike
from tilewright.frontends.models import ModelSource, Shapes, is_model, open_model, shapes_for
from tilewright.frontends.sources import WorkloadSource
from tilewright.ir.errors import Error, GraphError
from tilewright.ir.sizes import least
from tilewright.targets.host import host_target
from tilewright.targets.limits import require_memory

T = TypeVar("T")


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
    precision: str | None = None,
    samples: Iterable[object] | None = None,
    tolerance: float | None = None,
    schedule: Mapping[str, Any] | PathLike | None = None,
    fallback: bool = False,
    function: str | None = None,
) -> Any:
    """Compile a workload or a model with its schedules from the tuning database. This never starts tuning.

    It gives a `Kernel` for a spec or a kernel, and otherwise a `Model`, or a `DynamicModel` while some sizes are open.

    Args:
        source: A spec such as `matmul:128x768x768:const:bias:relu`; a model from ONNX, MLIR, JAX or PyTorch;
            a function of NumPy arrays; or a kernel in `tilewright.language`.
        shapes: For a model, the shapes of its inputs or the values of its symbolic sizes, by name. A size may be a
            range, as in `(1, range(1, 513))`. The model then compiles once, for every size in it.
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
        precision: `f32`, `bf16`, `int8` or `int4` for a model's products, convolutions and embedding tables. Its
            inputs and results keep their types. By default a model runs as it is given.
        samples: Inputs like those that the model will get, from which int8 takes static scales. Each is a mapping by
            input name, a tuple, or the path of an `.npz` file. Without them, it takes the scales that `tune` stored,
            or else quantises activations as it runs.
        tolerance: How far a model's results may lie from the exact ones, as `norm(got - exact) / norm(exact)`. It
            takes the fastest plan within that which `tune` stored. With none, the model is exact, or `strict` refuses.
        schedule: Knobs to use in place of the database's, as a mapping, JSON or a file of it. Those left out keep their
            defaults. For a model, it maps the specs of some of its kernels to their knobs.
        fallback: Run the nodes of an ONNX model that Tilewright lacks in ONNX Runtime. `explain()` lists them.
        function: Which function of an MLIR module to compile. By default `main`, `forward`, `entry` or the only one.
    """
    compiler = Compiler.of(
        db,
        target,
        threads=threads,
        cache=cache,
        objective=objective,
        max_workspace=max_workspace,
        strict=strict,
        record_misses=record_misses,
        fast=fast,
        blas=blas,
        precision=precision,
        samples=samples,
        tolerance=tolerance,
    ).given(schedule, fallback, function)
    if not is_model(source):
        return build(compiler.choose(source, shapes, inputs), {} if constants is None else constants)
    with tidying():
        inputs = compiler.precision.examples_for(source, inputs)
        return _compile_model(open_model(source, inputs, constants, compiler.reading), shapes, inputs, compiler)


def _compile_model(model: ModelSource, shapes: Shapes | None, inputs: object, compiler: Compiler) -> Any:
    given = shapes_for([model], shapes, inputs)
    if None in model.settle(given).values() and not model.has_ranges(given):
        dynamic = DynamicModel(model, given, compiler)
        return dynamic._general if model.states_ranges and dynamic._general else dynamic
    compiled = compiler.model(model.specialise(given), model.name)
    if model.defaulted:
        compiled.overriding = Overrides(model, given, compiler).model_for
    return compiled


def build(choice: Choice, constants: Mapping[str, object]) -> Kernel:
    workload = choice.key.workload
    if host_target().can_run(choice.key.setting.target):
        require_memory(least(workload.nbytes), f"running {workload}")
    return kernel_for(choice, checked_constants(workload, constants))


class Overrides:
    """The forms of a model in which some inputs that have defaults are ordinary inputs. Each compiles on first use."""

    def __init__(self, source: ModelSource, given: Shapes, compiler: Compiler) -> None:
        self._source, self._given, self._compiler = source, given, compiler
        self._models = Specialisations[Model | DynamicModel]()
        set_aside(source.held_weights)

    def model_for(self, named: Mapping[str, Any]) -> "Model | DynamicModel | None":
        """The model that takes a call's keywords, or None if they override no default."""
        names = frozenset(self._source.defaulted.keys() & named.keys())
        if not names:
            return None
        return self._models.get(names, lambda: self._compile(self._source.taking(names)))

    def _compile(self, source: ModelSource) -> "Model | DynamicModel":
        if source.has_ranges(self._given):
            return self._compiler.for_many_shapes.model(source.specialise(self._given), source.name)
        return DynamicModel(source, self._given, self._compiler)


class DynamicModel:
    """A model with open sizes. It compiles once, with a symbol for each of them.

    Where that cannot be done, or a call has shapes that the symbols cannot express, it compiles for the call's own
    shapes, and keeps the last 16 of those.
    """

    def __init__(self, source: ModelSource, given: Shapes, compiler: Compiler) -> None:
        self._source, self._given, self._compiler = source, given, compiler.for_many_shapes
        self._models = Specialisations[Model]()
        self._general: Model | None = None
        self._obstacle = ""
        """Why there is no general model."""
        try:
            self._general = self._compiler.model(source.symbolic(given), source.name)
        except SampleError:
            raise
        except Error as error:
            self._obstacle = str(error)
        self._latest: Model | None = None
        self._latest_shapes: Sequence[tuple[int, ...]] = ()
        if not self._general and (samples := compiler.precision.samples):
            # The scales are measured at the samples' own shapes, and then serve all others.
            self.for_shapes(shapes_for([source], None, samples[0].example))
        self._overrides = Overrides(source, given, compiler)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        if named and (other := self._overrides.model_for(named)):
            return other(*arrays, **named)
        return self._serve(arrays, named, lambda model: model(*arrays, **named))

    def for_shapes(self, shapes: Shapes) -> Model:
        """A model that is compiled for these shapes alone."""
        source = self._source
        given = {**self._given, **shapes_for([source], shapes)}
        self._latest = self._models.get(
            tuple(source.settle(given).values()), lambda: self._compiler.model(source.specialise(given), source.name)
        )
        return self._latest

    def explain(self) -> str:
        """For the code that was last used."""
        waiting = ", ".join(f"{name} {each}" for name, each in self._source.inputs.items())
        model = self._latest or self._general
        lines = [model.explain() if model else f"{self._source.name} waits for shapes: {waiting}"]
        if self._obstacle:
            lines.append(f"It compiles for each set of shapes, since it cannot for all at once: {self._obstacle}")
        return "\n".join(lines)

    def profile(self, /, *arrays: Any, rounds: int = 11, **named: Any) -> list[dict[str, Any]]:
        return self._serve(arrays, named, lambda model: model.profile(*arrays, rounds=rounds, **named))

    def export(self, path: PathLike, shared: bool = False) -> list[Path]:
        """For the shapes that were last used."""
        if not (model := self._latest):
            raise GraphError(f"give {self._source.name} its sizes or their ranges in shapes=, or call it first")
        if model is self._general:
            model = self.for_shapes(dict(zip(self._source.inputs, self._latest_shapes, strict=True)))
        return model.export(path, shared)

    def save(self, path: PathLike) -> Path:
        """For all sizes. If it compiles for each set of shapes, then for those that were last used."""
        return self._whole().save(path)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._whole().__reduce__()

    def __copy__(self) -> "DynamicModel":
        return self

    def __deepcopy__(self, _: object) -> "DynamicModel":
        return self

    def __repr__(self) -> str:
        return f"<tilewright.DynamicModel {self._source.name}>"

    def _whole(self) -> Model:
        if not (model := self._general or self._latest):
            raise GraphError(f"{self._obstacle}; so give its sizes in shapes=, or call it first")
        return model

    def _serve(self, arrays: Sequence[Any], named: Mapping[str, Any], use: Callable[[Model], T]) -> T:
        names = list(self._source.inputs)
        inputs = {name: array for name, array in named.items() if name != "out" or name in names}
        given = name_arguments(self._source.name, names, arrays, inputs)
        shapes = {name: shape_of(name, given[name]) for name in names}
        refusal = None
        if self._general:
            try:
                result = use(self._general)
            except ShapeError as error:
                refusal = error
            else:
                self._latest, self._latest_shapes = self._general, list(shapes.values())
                return result
        try:
            self._latest = self._models.get(tuple(shapes.values()), lambda: self.for_shapes(shapes))
        except GraphError as error:
            raise error if refusal is None else ShapeError(f"{refusal}. For these shapes alone, {error}") from None
        return use(self._latest)
