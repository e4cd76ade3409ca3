"""Loading a program into this process: its kernels, its constants, and the entry point that joins them."""

import time
from collections.abc import MutableMapping
from weakref import WeakValueDictionary

import numpy as np

from tilewright.codegen.kernel import ENTRY
from tilewright.codegen.machine import emit_object
from tilewright.codegen.program import CLOCKS, PROGRAM, constant_symbol, generate_program, kernel_symbol
from tilewright.ir.dtypes import Array
from tilewright.runtime.buffers import address_of, allocate
from tilewright.runtime.loader import Loaded, load
from tilewright.schedules.layout import round_up
from tilewright.targets.limits import require_memory
from tilewright.targets.target import CACHE_LINE, CpuTarget

from .cache import cached
from .program import Constant, Program

_LARGE = 1 << 20
"""A constant of this size that needs no packing is read where it lies."""

_placed: MutableMapping[Constant, Array] = WeakValueDictionary()
"""Programs that were built from one graph's nodes share their packed weights."""


class Linked:
    def __init__(self, program: Program) -> None:
        self._program = program
        require_memory(program.workspace_bytes + sum(each.nbytes for each in program.constants), "this model")
        self._kernels = [load(code, ENTRY) for code in program.objects()]
        self._constants = _place(list(program.constants))
        self.entry = self._link()

    def with_clocks(self) -> tuple[Loaded, Array]:
        """An entry point that notes the time around each step, and where: as seconds and nanoseconds."""
        clocks = np.zeros((len(self._program.calls) + 1, 2), np.int64)
        return self._link(clocks), clocks

    def _link(self, clocks: Array | None = None) -> Loaded:
        graph, target, calls = self._program.graph, self._program.setting.target, self._program.calls
        assert isinstance(target, CpuTarget)
        arrays, clock = len(graph.inputs) + len(graph.outputs), None if clocks is None else time.CLOCK_MONOTONIC

        def make() -> bytes:
            return emit_object([str(generate_program(target, arrays, calls, clock))], target)

        imports = {kernel_symbol(number): each.address for number, each in enumerate(self._kernels)}
        imports |= {constant_symbol(number): address_of(each) for number, each in enumerate(self._constants)}
        imports |= {} if clocks is None else {CLOCKS: address_of(clocks)}
        code = cached(f"{target} {target.triple} {arrays} {calls} {clock}", make)
        return load(code, PROGRAM, imports, keep=(self._kernels, self._constants, clocks))


def _place(constants: list[Constant]) -> list[Array]:
    """In one buffer, in the order of their use, so that they fill whole huge pages and are read as one stream."""
    placed = {each: array for each in constants if (array := _placed.get(each)) is not None}
    placed |= {each: each.make() for each in constants if not each.packing and each.nbytes >= _LARGE}
    missing = [each for each in constants if each not in placed]
    memory, start = allocate(sum(round_up(each.nbytes, CACHE_LINE) for each in missing)), 0
    for each in missing:
        placed[each] = memory[start : start + each.nbytes]
        placed[each][:] = each.make()
        _placed[each] = placed[each]
        start += round_up(each.nbytes, CACHE_LINE)
    return [placed[each] for each in constants]
