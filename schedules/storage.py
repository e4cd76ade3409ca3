"""Where a kernel keeps its staged copies and its scratch: in the workspace, or if constant in its operands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.evaluate import evaluate
from tilewright.ir.nest import Stage
from tilewright.ir.operand import Operand
from tilewright.targets.target import CACHE_LINE

from .layout import PanelPacking, round_up


@dataclass(frozen=True)
class Part:
    """A constant as given, or a staged copy of it. Either may then be packed into panels of words."""

    copy: Operand
    stage: Stage | None = None
    panels: PanelPacking | None = None

    @property
    def nbytes(self) -> int:
        return self.panels.elements * max(4, self.copy.dtype.size) if self.panels else self.copy.nbytes

    def make(self, array: Array) -> Array:
        made = evaluate(self.stage.nest, {self.stage.source.name: array}) if self.stage else array
        flat = np.ascontiguousarray(made).reshape(-1).view(np.uint8)
        return self.panels.apply(flat.view(f"u{max(4, self.copy.dtype.size)}")).view(np.uint8) if self.panels else flat


@dataclass(frozen=True)
class Packing:
    """What a kernel is given in place of one constant: its parts, each on a cache line."""

    parts: tuple[Part, ...]

    @property
    def offsets(self) -> list[int]:
        return offsets_of([part.nbytes for part in self.parts])[:-1]

    @property
    def nbytes(self) -> int:
        return self.offsets[-1] + self.parts[-1].nbytes

    def apply(self, array: Array) -> Array:
        if len(self.parts) == 1:
            return self.parts[0].make(array)
        packed = np.zeros(self.nbytes, np.uint8)
        for offset, part in zip(self.offsets, self.parts, strict=True):
            packed[offset : offset + part.nbytes] = part.make(array)
        return packed


class Storage:
    """Offsets count bytes from the workspace's first cache line."""

    def __init__(self, stages: Sequence[Stage], scratch_bytes: int = 0) -> None:
        self.stages = [stage for stage in stages if not stage.copy.constant]
        """Those that the kernel makes on every call."""
        self._constant = [stage for stage in stages if stage.copy.constant]
        *self.offsets, self.scratch_offset = offsets_of([stage.copy.nbytes for stage in self.stages])
        total = self.scratch_offset + scratch_bytes
        self.workspace_bytes = total + CACHE_LINE if total else 0

    def packings(self, direct: Sequence[Operand], panels: Mapping[str, PanelPacking]) -> dict[str, Packing]:
        """`direct` are the operands that the kernel reads unstaged. `panels` go by the name of what they pack."""
        parts: dict[str, list[Part]] = {x.name: [Part(x, None, panels.get(x.name))] for x in direct if x.constant}
        for stage in self._constant:
            parts.setdefault(stage.source.name, []).append(Part(stage.copy, stage, panels.get(stage.copy.name)))
        return {name: Packing(tuple(each)) for name, each in parts.items() if any(x.stage or x.panels for x in each)}


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Where each begins, and where one more would."""
    return [sum(round_up(size, CACHE_LINE) for size in sizes[:count]) for count in range(len(sizes) + 1)]
