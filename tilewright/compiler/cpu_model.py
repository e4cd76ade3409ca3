"""Calling a model on a CPU, whether its code was just compiled or came from a file. This must not import LLVM."""

import ctypes
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import OperandError
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import greatest, value_of
from tilewright.runtime.buffers import address_of, allocate
from tilewright.runtime.loaded import Loaded
from tilewright.targets.limits import require_memory

from .binding import Binding, Shape, operands_at
from .description import Description
from .model import Model
from .model_file import Contents, to_bytes, write_model
from .operands import dense, match_arguments, name_arguments, shape_of
from .results import destinations

MAX_FORMS = 256
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Code(Protocol):
    """A model's machine code with its weights. The entry point is described in `codegen/program.py`."""

    def bind(self, operands: Sequence[Operand], sizes: Sequence[int]) -> Callable[..., bool]:
        """A function of an array for each operand, and a workspace. It says whether it could use them as they are.

        The operands have fixed shapes, and `sizes` are the values that the model's symbols have for those.
        """

    @property
    def entry(self) -> Loaded: ...

    def with_clocks(self) -> tuple[Loaded, Array]:
        """An entry point that notes the time around each step, and where: as seconds and nanoseconds."""

    def contents(self, name: str) -> Contents:
        """What a saved model holds."""

    def export(self, stem: Path, shared: bool) -> list[Path]: ...


@dataclass(frozen=True)
class Form:
    """A model at the sizes of one call. All its forms run the same code."""

    sizes: Sequence[int]
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    results: Sequence[tuple[Shape, np.dtype[Any]]]
    workspace_bytes: int
    run: Callable[..., bool]


class CpuModel(Model):
    def __init__(self, description: Description, name: str, code: Code) -> None:
        super().__init__(description, name)
        self._code = code
        self._names = [each.name for each in self._inputs]
        self._binding = Binding(name, self._inputs)
        self._fixed = None if description.parameters else self._form_at({})
        self._forms: dict[tuple[Shape, ...], Form] = {}
        self._idle: list[Array] = []
        """Workspaces. There are as many as calls have ever overlapped."""

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        out = None
        if named or len(arrays) != len(self._names):
            if other := self.overriding(named):
                return other(*arrays, **named)
            out = named.pop("out", None) if self._takes_out else None
            arrays = self._in_order(arrays, named)
        form = self._fixed or self._form_for(arrays)
        workspace = self._borrow(form.workspace_bytes)
        try:
            results = [np.empty(*each) for each in form.results] if out is None else []
            if out is not None or not form.run(*arrays, *results, workspace):
                results = self._call_carefully(form, arrays, out, workspace)
            elif self._description.checks:
                self._raise_failed_check(workspace)
        finally:
            self._idle.append(workspace)
        return results[0] if len(results) == 1 else tuple(results)

    def save(self, path: str | os.PathLike[str]) -> Path:
        return write_model(path, self._code.contents(self._name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (to_bytes(self._code.contents(self._name)),)

    def _in_order(self, arrays: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(arrays) :]
        if len(arrays) + len(named) != len(self._names) or not all(map(named.__contains__, rest)):
            name_arguments(self._name, self._names, arrays, named)  # It raises the error that fits.
        return (*arrays, *map(named.__getitem__, rest))

    def _form_for(self, arrays: Sequence[Any]) -> Form:
        shapes = tuple(map(shape_of, self._names, arrays))
        if not (form := self._forms.get(shapes)):
            values = self._binding.values(shapes)
            self._note_sizes(values)
            form = self._keep_form(shapes, values)
        return form

    def _keep_form(self, key: tuple[Shape, ...], values: Mapping[str, int]) -> Form:
        if len(self._forms) >= MAX_FORMS:
            self._forms.clear()
        form = self._forms[key] = self._form_at(values)
        return form

    def _form_at(self, values: Mapping[str, int]) -> Form:
        sizes = [values[each.name] for each in self._description.parameters]
        inputs, outputs = operands_at(self._inputs, values), operands_at(self._description.written, values)
        results = [(each.shape, each.dtype.numpy) for each in outputs]
        workspace_bytes = value_of(self._description.workspace_bytes, values)
        return Form(sizes, inputs, outputs, results, workspace_bytes, self._code.bind([*inputs, *outputs], sizes))

    def _run_at(self, addresses: Sequence[int], values: Mapping[str, int]) -> None:
        sizes = [values[each.name] for each in self._description.symbols]
        workspace = self._borrow(value_of(self._description.workspace_bytes, values))
        try:
            table = np.array([*addresses, address_of(workspace), *sizes], np.uint64)
            _ENTRY(self._code.entry.address)(address_of(table))
            self._raise_failed_check(workspace)
        finally:
            self._idle.append(workspace)

    def _borrow(self, nbytes: int) -> Array:
        """Take a workspace that no other call is using. The caller puts it back among the idle ones."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            return self._allocate(nbytes)
        return workspace if len(workspace) >= nbytes else self._allocate(nbytes)

    def _allocate(self, nbytes: int) -> Array:
        """A workspace with room to grow, as a decoder's does with each token. Untouched pages take no memory."""
        if not self._fixed:
            require_memory(nbytes, f"{self._name}, at these sizes,")
        return allocate(min(2 * nbytes, max(nbytes, greatest(self._description.workspace_bytes))))

    def _call_carefully(self, form: Form, arrays: Sequence[Any], out: object, workspace: Array) -> list[Array]:
        """Raise the error that fits, or copy the arrays that the code cannot use as they are."""
        given = match_arguments(self._name, form.inputs, arrays, {})
        wanted = {} if out is None else destinations(self._name, form.outputs, out, given, self._description.in_place)
        inputs = [dense(each, given[each.name]) for each in form.inputs]
        direct = {name for name, array in wanted.items() if array.size and array.flags.carray and array.dtype.isnative}
        results = [
            dense(each, wanted[each.name]) if each.name in direct else np.empty(each.shape, each.dtype.numpy)
            for each in form.outputs
        ]
        ran = form.run(*inputs, *results, workspace)
        assert ran, "dense arrays of the right shapes and types pass the native checks"
        self._raise_failed_check(workspace)
        for operand, result in zip(self._outputs, results, strict=True):
            if operand.name in wanted and operand.name not in direct:
                wanted[operand.name][...] = result
        return [wanted.get(operand.name, result) for operand, result in zip(self._outputs, results, strict=True)]

    def _sizes_of(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> Mapping[str, int]:
        return self._binding.values(list(map(shape_of, self._names, self._in_order(arrays, named))))

    def _export(self, stem: Path, shared: bool) -> list[Path]:
        return self._code.export(stem, shared)

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        arrays = self._in_order(arrays, named)
        return self._time_form(self._fixed or self._form_for(arrays), arrays, rounds)

    def _time_form(self, form: Form, arrays: Sequence[Any], rounds: int) -> Array:
        entry, clocks = self._code.with_clocks()
        given = match_arguments(self._name, form.inputs, arrays, {})
        buffers = [
            *(dense(each, given[each.name]) for each in form.inputs),
            *(np.empty(*each) for each in form.results),
            self._allocate(form.workspace_bytes),
        ]
        addresses, samples = np.array([*map(address_of, buffers), *form.sizes], np.uint64), []
        for _ in range(rounds):
            clocks[:] = 0
            _ENTRY(entry.address)(address_of(addresses))
            self._raise_failed_check(buffers[-1])
            nanoseconds = clocks @ [10**9, 1]  # Each reading of the clock is its seconds and its nanoseconds.
            samples.append(np.diff(nanoseconds) / 1e9)
        return np.array(samples)

    def _raise_failed_check(self, workspace: Array) -> None:
        if status := int(workspace[:4].view(np.int32)[0]):
            self._raise_status(status)

    def _raise_status(self, status: int) -> None:
        raise OperandError(self._description.checks[status - 1])


def _unpickle(content: bytes) -> Model:
    """Pickles name this function. The module that does the work imports this one, so it is only imported here."""
    model: Model = importlib.import_module(".loading", __package__).unpickle(content)
    return model
