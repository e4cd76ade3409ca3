"""Loading a program into this process: its kernels, its constants, and the entry point that joins them."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tilewright.backends.registry import device_for
from tilewright.codegen.kernel import ENTRY
from tilewright.codegen.program import CLOCKS, HOST, PROGRAM, constant_symbol, kernel_symbol
from tilewright.ir.dtypes import Array
from tilewright.ir.errors import GraphError
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import least
from tilewright.runtime.buffers import address_of
from tilewright.runtime.loaded import Loaded, bind_plainly
from tilewright.runtime.loader import load
from tilewright.runtime.pycall import MAX_SLOTS, Parameter, bind
from tilewright.targets.host import host_target
from tilewright.targets.limits import require_memory

from .cpu_model import CpuModel
from .export import export_program
from .general_model import model_of
from .host_calls import HostCalls
from .model_file import Contents
from .native import TINY_FLOPS, refusal
from .program import Program
from .saving import contents_of
from .weights import place


def cpu_model(program: Program, name: str, pool: Loaded | None = None) -> CpuModel:
    description = program.outline.description
    if len(description.inputs) + len(description.written) > MAX_SLOTS:
        raise GraphError(f"{name} has more than {MAX_SLOTS} inputs and outputs")
    host = HostCalls(program.foreign) if program.foreign else None
    return model_of(description, name, Linked(program, pool, host), host)


class Linked:
    """A program's code and its packed weights. It holds nothing of the graph, so the weights as given can be freed.

    Code for another processor is not loaded. It can be saved and exported, but not called.
    """

    def __init__(self, program: Program, pool: Loaded | None, host: HostCalls | None) -> None:
        self._host = host
        self._outline = outline = program.outline
        self._runs_here = host_target().can_run(outline.target)
        about = outline.description
        require_memory(about.constant_bytes + least(about.workspace_bytes) * self._runs_here, "this model")
        self._kernels = [load(code, ENTRY, pool=pool) for code in outline.kernel_objects] if self._runs_here else []
        self._constants = place(list(program.constants))
        self._entry = self._link() if self._runs_here else None

    def bind(self, operands: Sequence[Operand], sizes: Sequence[int]) -> Callable[..., bool]:
        if not self._entry:
            return refusal(self._outline.target)
        if sizes:
            return bind_plainly(self._entry, operands, sizes)
        parameters = [Parameter(operand, slot) for slot, operand in enumerate(operands)]
        return bind(self._entry, parameters, {}, self._outline.description.flops >= TINY_FLOPS)

    @property
    def entry(self) -> Loaded:
        if not self._entry:
            device_for(self._outline.target)  # It raises, since this machine cannot run the code.
        assert self._entry
        return self._entry

    def with_clocks(self) -> tuple[Loaded, Array]:
        device_for(self._outline.target)  # It raises if this machine cannot run the code.
        clocks = np.zeros((len(self._outline.description.steps) + 1, 2), np.int64)
        return self._link(clocks), clocks

    def contents(self, name: str) -> Contents:
        return contents_of(self._outline, self._constants, name)

    def export(self, stem: Path, shared: bool) -> list[Path]:
        return export_program(self._outline, self._constants, stem, shared)

    def _link(self, clocks: Array | None = None) -> Loaded:
        imports = {kernel_symbol(number): each.address for number, each in enumerate(self._kernels)}
        imports |= {constant_symbol(number): address_of(each) for number, each in enumerate(self._constants)}
        imports |= {} if clocks is None else {CLOCKS: address_of(clocks)}
        imports |= {HOST: self._host.address} if self._host else {}
        code = self._outline.entry_object(None if clocks is None else time.CLOCK_MONOTONIC)
        return load(code, PROGRAM, imports, keep=(self._kernels, self._constants, clocks, self._host))
