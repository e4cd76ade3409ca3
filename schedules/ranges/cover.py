"""A cover: a few kernels, each for a part of a range of sizes, and the plan that joins them into one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from tilewright.ir.errors import ScheduleError, quote
from tilewright.ir.operand import Operand
from tilewright.ir.sizes import OPEN, Dim, Symbol, maximum, value_of
from tilewright.ir.weight_format import WeightFormat
from tilewright.targets.target import CpuTarget

from ..knobs import Knobs
from ..menu import CpuPlan, format_of
from ..storage import Packing, Storage


@dataclass(frozen=True)
class Piece:
    """An ordinary schedule, which was chosen at one size and serves the sizes around it."""

    up_to: int
    """The greatest size that it serves. The least follows that of the piece before."""
    schedule: Knobs
    threads: int
    """The most that it uses. A small call takes fewer."""


@dataclass(frozen=True)
class Cover(Knobs):
    by: str
    """The symbol whose value picks the piece."""
    pieces: tuple[Piece, ...]
    format: str = ""
    """The format of the constant weights, if the pieces must be told it to agree on one packed copy."""

    @property
    def threads(self) -> int:
        return max(piece.threads for piece in self.pieces)

    @property
    def is_scalable(self) -> bool:
        return any(piece.schedule.is_scalable for piece in self.pieces)

    def __str__(self) -> str:
        if len(self.pieces) == 1:
            return f"for every size, {self.pieces[0].schedule}"
        *others, last = self.pieces
        lines = [f"up to {piece.up_to}, {piece.schedule}" for piece in others]
        return "; ".join([*lines, f"from {others[-1].up_to + 1}, {last.schedule}"])

    def knobs(self) -> dict[str, Any]:
        pieces = [{**vars(piece), "schedule": piece.schedule.knobs()} for piece in self.pieces]
        return {"by": self.by, "pieces": pieces, "format": self.format}

    @staticmethod
    def read(knobs: Mapping[str, Any], read_piece: Callable[[Mapping[str, Any]], Knobs]) -> "Cover":
        """Read stored knobs, which are data from outside and may be anything."""

        def piece(stored: object) -> Piece:
            match stored:
                case {"up_to": int(up_to), "schedule": dict(schedule), "threads": int(threads)}:
                    return Piece(up_to, read_piece(schedule), threads)
            raise ScheduleError(f"{quote(stored)} is not a piece of a range's schedule")

        match knobs:
            case {"by": str(by), "pieces": [_, *_] as pieces, "format": str(weights), **rest} if not rest:
                return Cover(by, tuple(map(piece, pieces)), weights)
        raise ScheduleError("it is not the schedule of a range")

    def parts(self, symbol: Symbol) -> list[tuple[Symbol, Piece]]:
        """Each piece that serves some of a symbol's range, with that part. The last piece serves all the rest."""
        parts, low = [], symbol.low
        for piece in (*self.pieces[:-1], replace(self.pieces[-1], up_to=OPEN)):
            if low <= (high := min(piece.up_to, symbol.high)):
                parts.append((replace(symbol, low=low, high=high), piece))
                low = high + 1
        return parts


@dataclass(frozen=True)
class CoverPlan:
    schedule: Cover
    target: CpuTarget
    operands: Sequence[Operand]
    symbols: Sequence[Symbol]
    parts: Sequence[tuple[Symbol, CpuPlan]]
    """Each piece's plan, with the part of the range that it serves, in ascending order."""

    @cached_property
    def storage(self) -> Storage:
        """The pieces lay out the workspace themselves."""
        return Storage([])

    @cached_property
    def workspace_bytes(self) -> Dim:
        whole_ranges = {each.name: each.size for each in self.symbols}
        return reduce(maximum, (value_of(plan.workspace_bytes, whole_ranges) for _, plan in self.parts))

    @property
    def weight_format(self) -> WeightFormat | None:
        return format_of(self.parts[0][1])

    def packings(self, operands: Sequence[Operand]) -> Mapping[str, Packing]:
        return self.parts[0][1].packings(operands)
