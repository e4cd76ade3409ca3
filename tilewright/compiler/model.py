"""A compiled model: the callable that `tilewright.compile` returns for a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.database.files import PathLike
from tilewright.ir.arguments import whole_number
from tilewright.ir.dtypes import Array
from tilewright.ir.units import gflops, show_bytes
from tilewright.ir.workload import Workload

from .export import export_program
from .program import Program


class Model(ABC):
    """A graph, compiled for one set of shapes. Call it with its inputs, by position or name. Threads may share it."""

    def __init__(self, program: Program, name: str) -> None:
        self._program, self._name = program, name
        self._inputs = [tensor.operand(name) for name, tensor in program.graph.inputs.items()]
        self._outputs = [tensor.operand(name) for name, tensor in program.graph.outputs.items()]
        self.overriding: Callable[[Mapping[str, Any]], Callable[..., Any] | None] = lambda named: None
        """If these keywords override inputs that have defaults, it gives the model that takes them too."""

    @abstractmethod
    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Compute the results: one array, or a tuple if the model has several."""

    @property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """Each one's shape and type, in the order in which a call takes them."""
        return {each.name: (each.shape, each.dtype.numpy) for each in self._inputs}

    @property
    def outputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        return {each.name: (each.shape, each.dtype.numpy) for each in self._outputs}

    @property
    def workspace_bytes(self) -> int:
        """The arena that each concurrent call needs."""
        return self._program.workspace_bytes

    @property
    def flops(self) -> int:
        return sum(node.workload.flops for node in self._program.steps if node.workload)

    def kernels(self) -> list[dict[str, Any]]:
        """Each distinct kernel, in the order of first use."""
        program = self._program
        rows: dict[Workload, dict[str, Any]] = {}
        for node in program.steps:
            assert node.workload
            if node.workload not in rows:
                choice = program.choices[node.workload]
                rows[node.workload] = {
                    "workload": str(node.workload),
                    "count": 0,
                    "cache": choice.key.setting.cache,
                    "origin": choice.origin,
                    "schedule": choice.schedule.knobs(),
                    "result_bytes": node.nbytes,
                    "workspace_bytes": program.workspace_of(node),
                }
            rows[node.workload]["count"] += 1
        return list(rows.values())

    def explain(self) -> str:
        """Each kernel's workload, schedule, and where that came from; and where the memory goes."""
        program, rows = self._program, self.kernels()
        misses = sum(choice.is_miss for choice in program.choices.values())
        lines = [
            f"{self._name} on {program.setting.machine}",
            f"  steps:     {len(program.steps)}, of {len(rows)} kernels, of which {misses} missed the database",
            f"  arena:     {show_bytes(self.workspace_bytes)}; live tensors peak at {show_bytes(program.live_bytes)}",
            f"  constants: {show_bytes(sum(each.nbytes for each in program.constants))}",
        ]
        for row, choice in zip(rows, program.choices.values(), strict=True):
            lines += [
                f"{row['count']} x {row['workload']}",
                f"  schedule:  {choice.schedule}",
                f"  source:    {choice.explanation}",
                f"  memory:    {show_bytes(row['result_bytes'])} result, "
                f"{show_bytes(row['workspace_bytes'])} workspace",
            ]
        return "\n".join(lines)

    def profile(self, /, *arrays: Any, rounds: int = 11, **named: Any) -> list[dict[str, Any]]:
        """The rows of `kernels`, slowest first, with the `seconds` that all calls of each take within the model."""
        rounds = whole_number("rounds", rounds, 1, 100_000)
        samples = self._time_calls(arrays, named, 1 + rounds)[1:]  # The first round only warms the caches.
        of_calls = np.median(samples, axis=0)
        of_kernels = np.bincount([call.kernel for call in self._program.calls], of_calls) if len(of_calls) else of_calls
        rows = self.kernels()
        for row, workload, seconds in zip(rows, self._program.choices, of_kernels, strict=True):
            row["seconds"] = float(seconds)
            row["share"] = float(seconds / of_kernels.sum())
            row["gflops"] = gflops(row["count"] * workload.flops, max(float(seconds), 1e-9))
        return sorted(rows, key=lambda row: -row["seconds"])

    def export(self, path: PathLike, shared: bool = False) -> list[Path]:
        """Write `PATH.o`, or if `shared` `PATH.so`, and `PATH.h`. The last part of the path names the function."""
        return export_program(self._program, Path(path).expanduser(), shared)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name} {tensor}" for name, tensor in self._program.graph.inputs.items())
        return f"<tilewright.Model {self._name}: {inputs}>"

    @abstractmethod
    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        """Run the model `rounds` times. Each row of the result has the seconds of every call in one round."""
