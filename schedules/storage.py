"""Where a kernel keeps its scratch and the staged copies of its operands.

A copy of a constant is made once, and is passed in place of that operand. Everything else lies in the workspace.
"""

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
    def _word_bytes(self) -> int:
        """Panels move narrow elements in groups that fill 32 bits."""
        return max(4, self.copy.dtype.size)

    @property
    def nbytes(self) -> int:
        return self.panels.elements * self._word_bytes if self.panels else self.copy.nbytes

    def write(self, array: Array, zeros: Array) -> None:
        """Write this part's bytes over `zeros`, given the constant as the user has it."""
        if self.stage:
            array = evaluate(self.stage.nest, {self.stage.source.name: array})
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self.panels:
            word = f"u{self._word_bytes}"
            self.panels.apply(flat.view(word), zeros.view(word))
        else:
            zeros[:] = flat


@dataclass(frozen=True)
class Packing:
    """What a kernel is given in place of one constant: its parts in order, each aligned to a cache line."""

    parts: tuple[Part, ...]

    @property
    def offsets(self) -> list[int]:
        return offsets_of([part.nbytes for part in self.parts])[:-1]

    @property
    def nbytes(self) -> int:
        return self.offsets[-1] + self.parts[-1].nbytes

    def apply(self, array: Array, zeros: Array | None = None) -> Array:
        """Give the packed bytes. They are written over `zeros`, if that is given."""
        packed = np.zeros(self.nbytes, np.uint8) if zeros is None else zeros
        for offset, part in zip(self.offsets, self.parts, strict=True):
            part.write(array, packed[offset : offset + part.nbytes])
        return packed


class Storage:
    """The layout of a workspace: the staged copies, then the scratch.

    Offsets count bytes from the first cache line that begins in the workspace, which need not be aligned itself.
    """

    def __init__(self, stages: Sequence[Stage], scratch_bytes: int = 0) -> None:
        self.stages = [stage for stage in stages if not stage.copy.constant]
        """The stages that the kernel must run on every call, because their sources are not constant."""
        self._constant = [stage for stage in stages if stage.copy.constant]
        *self.offsets, self.scratch_offset = offsets_of([stage.copy.nbytes for stage in self.stages])
        total = self.scratch_offset + scratch_bytes
        self.workspace_bytes = total + CACHE_LINE if total else 0

    def packings(self, direct: Sequence[Operand], panels: Mapping[str, PanelPacking]) -> dict[str, Packing]:
        """Return the packing of each constant that is staged or packed.

        `direct` lists the operands that the kernel reads unstaged. `panels` is keyed by the name of what is packed.
        """
        parts: dict[str, list[Part]] = {x.name: [Part(x, None, panels.get(x.name))] for x in direct if x.constant}
        for stage in self._constant:
            parts.setdefault(stage.source.name, []).append(Part(stage.copy, stage, panels.get(stage.copy.name)))
        return {name: Packing(tuple(each)) for name, each in parts.items() if any(x.stage or x.panels for x in each)}


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Lay arrays out on cache lines, one after another. Return the offset of each, and then that of the end."""
    return [sum(round_up(size, CACHE_LINE) for size in sizes[:count]) for count in range(len(sizes) + 1)]
