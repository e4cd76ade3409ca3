"""A compiled model: the callable that `tilewright.compile` returns for a graph."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.backends.registry import device_for
from tilewright.database.files import PathLike
from tilewright.ir.arguments import whole_number
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import GraphError, OperandError
from tilewright.ir.units import gflops, show_bytes
from tilewright.runtime.buffers import address_of, allocate
from tilewright.runtime.pycall import MAX_SLOTS, Parameter, bind
from tilewright.targets.host import host_target

from .export import export_program
from .kernel import TINY_FLOPS
from .linking import Linked
from .operands import dense, match_arguments
from .program import Program


class Model:
    """A graph, compiled for one set of shapes. Call it with its inputs, by position or name. Threads may share it."""

    def __init__(self, program: Program, name: str) -> None:
        self._program, self._name, graph = program, name, program.graph
        self._inputs = [tensor.operand(name) for name, tensor in graph.inputs.items()]
        outputs = [tensor.operand(name) for name, tensor in graph.outputs.items()]
        if len(self._inputs) + len(outputs) > MAX_SLOTS:
            raise GraphError(f"{name} has more than {MAX_SLOTS} inputs and outputs")
        self._results = [(each.shape, each.dtype.numpy) for each in outputs]
        self._idle: list[Array] = []
        """Workspaces. There are as many as calls have ever overlapped."""
        self._run: Callable[..., bool] = lambda *_: bool(device_for(program.setting.target))  # It raises.
        if host_target().can_run(program.setting.target):
            self._linked = Linked(program)
            parameters = [Parameter(operand, slot) for slot, operand in enumerate([*self._inputs, *outputs])]
            self._run = bind(self._linked.entry, parameters, {}, self.flops >= TINY_FLOPS)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """One array, or a tuple if the model has several results."""
        results = [np.empty(*each) for each in self._results]
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = allocate(self.workspace_bytes)
        try:
            if named or len(arrays) != len(self._inputs) or not self._run(*arrays, *results, workspace):
                ran = self._run(*self._usable(arrays, named), *results, workspace)
                assert ran, "dense arrays of the right shapes and types pass the native checks"
            if self._program.graph.checks:
                self._raise_failed_check(workspace)
        finally:
            self._idle.append(workspace)
        return results[0] if len(results) == 1 else tuple(results)

    @property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """Each one's shape and type, in the order in which a call takes them."""
        return {each.name: (each.shape, each.dtype.numpy) for each in self._inputs}

    @property
    def outputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        return dict(zip(self._program.graph.outputs, self._results, strict=True))

    @property
    def workspace_bytes(self) -> int:
        """The arena that each concurrent call needs."""
        return self._program.workspace_bytes

    @property
    def flops(self) -> int:
        return sum(node.workload.flops for node in self._program.steps if node.workload)

    def kernels(self) -> list[dict[str, Any]]:
        """Each distinct kernel, in the order of first use."""
        rows: dict[object, dict[str, Any]] = {}
        for node in self._program.steps:
            assert node.workload
            choice = self._program.choices[node.workload]
            row = {
                "workload": str(node.workload),
                "count": 0,
                "cache": choice.key.setting.cache,
                "origin": choice.origin,
            }
            sizes = {"result_bytes": node.nbytes, "workspace_bytes": self._program.workspace_of(node)}
            rows.setdefault(node.workload, row | {"schedule": choice.schedule.knobs()} | sizes)["count"] += 1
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
        steps = np.median(self._time_calls(arrays, named, 1 + whole_number("rounds", rounds, 1, 100_000))[1:], axis=0)
        totals = np.bincount([call.kernel for call in self._program.calls], steps) if len(steps) else steps
        rows = [
            row
            | {"seconds": float(seconds), "share": float(seconds / totals.sum())}
            | {"gflops": gflops(row["count"] * workload.flops, max(float(seconds), 1e-9))}
            for row, workload, seconds in zip(self.kernels(), self._program.choices, totals, strict=True)
        ]
        return sorted(rows, key=lambda row: -row["seconds"])

    def export(self, path: PathLike, shared: bool = False) -> list[Path]:
        """Write `PATH.o`, or if `shared` `PATH.so`, and `PATH.h`. The last part of the path names the function."""
        return export_program(self._program, Path(path).expanduser(), shared)

    def __repr__(self) -> str:
        return (
            f"<tilewright.Model {self._name}: {', '.join(f'{n} {x}' for n, x in self._program.graph.inputs.items())}>"
        )

    def _time_calls(self, arrays: tuple[Any, ...], named: dict[str, Any], rounds: int) -> Array:
        device_for(self._program.setting.target)
        entry, clocks = self._linked.with_clocks()
        buffers = [
            *self._usable(arrays, named),
            *(np.empty(*each) for each in self._results),
            allocate(self.workspace_bytes),
        ]
        addresses, samples = np.array(list(map(address_of, buffers)), np.uint64), []
        for _ in range(rounds):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry.address)(address_of(addresses))
            self._raise_failed_check(buffers[-1])
            samples.append(np.diff(clocks @ [10**9, 1]) / 1e9)
        return np.array(samples)

    def _usable(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> list[Array]:
        given = match_arguments(self._name, self._inputs, arrays, named)
        return [dense(operand, given[operand.name]) for operand in self._inputs]

    def _raise_failed_check(self, workspace: Array) -> None:
        if status := int(workspace[:4].view(np.int32)[0]):
            raise OperandError(self._program.graph.checks[status - 1].message)
