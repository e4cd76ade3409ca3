"""A compiled model: the callable that `tilewright.compile` returns for a graph, and `tilewright.load` for a file.

Loading a model imports this module, so it must not import LLVM.
"""

import ctypes
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from tilewright.ir.arguments import whole_number
from tilewright.ir.dtypes import Array
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import Dim, as_range, known_ends, value_of
from tilewright.ir.units import gflops, show_bytes

from .description import HITS, Description


class Model(ABC):
    """A graph, compiled for fixed shapes or for ranges. Call it with its inputs, by position or name.

    Threads may share it. Where sizes vary, its figures are for the top of each range, and for an open size the
    largest so far.
    """

    def __init__(self, description: Description, name: str) -> None:
        self._description, self._name = description, name
        self._inputs, self._outputs = description.inputs, description.outputs
        self._takes_out = all(each.name != "out" for each in self._inputs)
        self._largest = known_ends([*description.parameters, *description.rooms])
        self.overriding: Callable[[Mapping[str, Any]], Callable[..., Any] | None] = lambda named: None
        """If these keywords override inputs that have defaults, it gives the model that takes them too."""

    @abstractmethod
    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Compute the results: one array, or a tuple if the model has several.

        `out=` gives arrays to write them to: one, a sequence, or a dict by the outputs' names. A result that has
        none there gets a new array. If the model has an input called `out`, the keyword means that input.
        """

    @property
    def inputs(self) -> dict[str, tuple[tuple[Any, ...], np.dtype[Any]]]:
        """Each one's shape and type, in the order in which a call takes them. A size that varies is a `range`."""
        return dict(_declared(x, self._description.complex_inputs) for x in self._inputs)

    @property
    def outputs(self) -> dict[str, tuple[tuple[Any, ...], np.dtype[Any]]]:
        return dict(_declared(x, self._description.complex_outputs) for x in self._outputs)

    @property
    def in_place(self) -> dict[str, str]:
        """For each output that is an updated cache, the input with its old value.

        Pass that input's own array as the output's `out=`, and only the new rows are written.
        """
        return dict(self._description.in_place)

    @property
    def updates(self) -> list[str]:
        """The inputs that a call changes in place."""
        return list(self._description.updated)

    @property
    def workspace_bytes(self) -> int:
        """The arena that each concurrent call needs."""
        return self._figure(self._description.workspace_bytes)

    @property
    def flops(self) -> int:
        return self._figure(self._description.flops)

    def kernels(self) -> list[dict[str, Any]]:
        """Each distinct kernel, in the order of first use."""
        counts = Counter(self._description.steps)
        return [
            {
                "workload": kernel.workload,
                "count": counts[number],
                "cache": kernel.cache,
                "origin": kernel.origin,
                "schedule": dict(kernel.knobs),
                "result_bytes": self._figure(kernel.result_bytes),
                "workspace_bytes": self._figure(kernel.workspace_bytes),
            }
            for number, kernel in enumerate(self._description.kernels)
        ]

    def explain(self) -> str:
        """Each kernel's workload, schedule, and where that came from; and where the memory goes."""
        about, rows = self._description, self.kernels()
        misses = sum(kernel.origin not in HITS for kernel in about.kernels)
        live_bytes = self._figure(about.live_bytes)
        lines = [
            f"{self._name} on {about.machine}",
            *self._explain_sizes(),
            f"  steps:     {len(about.steps)}, of {len(rows)} kernels, of which {misses} missed the database",
            f"  arena:     {show_bytes(self.workspace_bytes)}; live tensors peak at {show_bytes(live_bytes)}",
            f"  constants: {show_bytes(about.constant_bytes)}",
            *about.notes,
            *self._explain_more(),
        ]
        for row, kernel in zip(rows, about.kernels, strict=True):
            lines += [
                f"{row['count']} x {kernel.workload}",
                f"  schedule:  {kernel.schedule}",
                f"  source:    {kernel.explanation}",
                f"  memory:    {show_bytes(row['result_bytes'])} result, "
                f"{show_bytes(row['workspace_bytes'])} workspace",
            ]
        return "\n".join(lines)

    def profile(self, /, *arrays: Any, rounds: int = 11, **named: Any) -> list[dict[str, Any]]:
        """The rows of `kernels`, slowest first, with the `seconds` that all calls of each take within the model."""
        rounds = whole_number("rounds", rounds, 1, 100_000)
        samples = self._time_calls(arrays, named, 1 + rounds)[1:]  # The first round only warms the caches.
        of_calls = np.median(samples, axis=0)
        of_kernels = np.bincount(self._description.steps, of_calls) if len(of_calls) else of_calls
        rows, sizes = self.kernels(), self._sizes_of(arrays, named)
        for row, kernel, seconds in zip(rows, self._description.kernels, of_kernels, strict=True):
            row["seconds"] = float(seconds)
            row["share"] = float(seconds / of_kernels.sum())
            row["gflops"] = gflops(row["count"] * value_of(kernel.flops, sizes), max(float(seconds), 1e-9))
        return sorted(rows, key=lambda row: -row["seconds"])

    def export(self, path: str | os.PathLike[str], shared: bool = False) -> list[Path]:
        """Write `PATH.o`, or if `shared` `PATH.so`, and `PATH.h`. The last part of the path names the function."""
        return self._export(Path(path).expanduser(), shared)

    @abstractmethod
    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the code and the packed weights to one file, which `tilewright.load` opens. Give the file's path."""

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name} {x.dtype}[{','.join(map(str, x.shape))}]" for x in self._inputs)
        return f"<tilewright.Model {self._name}: {inputs}>"

    def __copy__(self) -> Self:
        """A model never changes, so it serves as its own copy."""
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def _figure(self, count: Dim) -> int:
        return value_of(count, self._largest)

    def _note_sizes(self, values: Mapping[str, int]) -> None:
        self._largest = {name: max(largest, values.get(name, 0)) for name, largest in self._largest.items()}

    def _explain_sizes(self) -> list[str]:
        symbols, measured = self._description.symbols, self._description.rooms
        ranges = ", ".join(f"{x} in {x.range}{' by value' * (x in measured)}" for x in (*symbols, *measured))
        largest = ", ".join(f"{name}={value}" for name, value in self._largest.items())
        return [f"  sizes:     {ranges}; memory is given for {largest}"] if ranges else []

    def _explain_more(self) -> list[str]:
        return []

    def _sizes_of(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> Mapping[str, int]:
        """The values that a call gives the symbols."""
        return {}

    def _run_at(self, addresses: Sequence[int], values: Mapping[str, int]) -> None:
        arrays = list(map(array_at, (*self._inputs, *self._outputs), addresses))
        results = self(*arrays[: len(self._inputs)])
        for array, result in zip(
            arrays[len(self._inputs) :], results if type(results) is tuple else [results], strict=True
        ):
            array[...] = result

    @abstractmethod
    def _export(self, stem: Path, shared: bool) -> list[Path]: ...

    @abstractmethod
    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        """Run the model `rounds` times. Each row of the result has the seconds of every call in one round."""


def _declared(
    operand: Operand, complex_names: Sequence[str]
) -> tuple[str, tuple[tuple[int | range, ...], np.dtype[Any]]]:
    shape, dtype = tuple(map(as_range, operand.shape)), operand.dtype.numpy
    if operand.name in complex_names:
        return operand.name, (shape[:-1], np.result_type(dtype, np.complex64))
    return operand.name, (shape, dtype)


def by_addresses(model: Model) -> Callable[[Sequence[int], Mapping[str, int]], None]:
    """The model as a function of its arrays' addresses, inputs first, and of its symbols' values.

    Nothing is checked, so this is for a front end whose framework has already checked every shape and type.
    """
    return model._run_at


def array_at(operand: Operand, address: int) -> Array:
    memory = (ctypes.c_uint8 * operand.nbytes).from_address(address) if operand.nbytes else bytearray()
    return np.frombuffer(memoryview(memory), operand.dtype.numpy).reshape(operand.shape)
