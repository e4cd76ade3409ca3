"""How two workloads with the same arithmetic differ, and what one's winner says about the other's schedule."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import lru_cache
from typing import Any

from tilewright.ir.conv2d import Conv2d
from tilewright.ir.errors import ScheduleError, SpecError
from tilewright.ir.loops import Loops
from tilewright.ir.notation import show
from tilewright.ir.routines import Routine
from tilewright.ir.sizes import Dim, Size, Symbol, greatest, least, value_of
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Fused, Workload
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space


class Aspect(IntEnum):
    """What two near workloads may differ in. The later the aspect, the more it changes the best schedule."""

    ALLOWANCE = 1
    """The wanted workload allows more algorithms."""
    EPILOGUE = 2
    FILL = 3
    """The value of a convolution's padding."""
    STRIDES = 4
    """The gaps between the rows of a BLAS routine's matrices."""
    WEIGHTS = 5
    """The wanted workload's weights are constant. They are packed at compile time, however they were given."""
    SHORT_SUMS = 6
    """How small the weights are known to be, which decides the instructions on some targets."""
    LAYOUT = 7
    PACKING = 8
    """Only the stored workload's weights are constant."""


_ASPECTS = {
    **dict.fromkeys(("fast", "blas"), Aspect.ALLOWANCE),
    **dict.fromkeys(("bias", "residual", "activation", "formula"), Aspect.EPILOGUE),
    "fill": Aspect.FILL,
    "short_sums": Aspect.SHORT_SUMS,
    "leading": Aspect.STRIDES,
    **dict.fromkeys(("const", "weight_format"), Aspect.WEIGHTS),
    **dict.fromkeys(("ta", "tb", "layout", "planar", "bshd"), Aspect.LAYOUT),
}
"""By the name of a workload's field. Workloads that differ in any other field are not near."""

_SIZES = (
    "m",
    "n",
    "k",
    "images",
    "channels",
    "size",
    "filters",
    "rows",
    "columns",
    "batch",
    "heads",
    "queries",
    "keys",
)
"""The fields in which neighbours may differ. Each operator's first size in its spec is also the first of these."""
MAX_DOUBLINGS = 1
"""A winner says little about sizes that are further away than this, in all."""
_MANY_ROWS = 32
"""From here on the first size, which counts rows or images, hardly changes the best schedule, and so counts half."""


@dataclass(frozen=True)
class Gap:
    """What separates a stored workload from the wanted one."""

    aspects: tuple[Aspect, ...] = ()
    """One for each field that differs, the gravest first. Of two gaps, that with the lesser tuple is nearer."""
    words: tuple[str, ...] = ()
    """Each difference, for people."""

    @property
    def keeps_the_loops(self) -> bool:
        """Whether both kernels read memory in the same way, so that a schedule suits both as it is."""
        return all(aspect <= Aspect.STRIDES for aspect in self.aspects)


@dataclass(frozen=True)
class SizeGap(Gap):
    """What separates a neighbour, which may also differ in its sizes, from the wanted workload."""

    doublings: float = 0.0
    values: Mapping[str, int] = field(default_factory=dict)
    """If just one of the two has ranges, the values of its symbols at which it comes nearest to the other."""


def sizes_of(workload: Workload) -> tuple[Dim, ...]:
    """The sizes in which neighbours may differ. A kind of workload that has no neighbours gives none."""
    if isinstance(workload, Loops):
        return tuple(size for each in (workload.output, *workload.inputs) for size in each.shape)
    values = {} if isinstance(workload, Routine) else _values(workload)
    own = (values[name] for name in _SIZES if name in values)
    return tuple(size for each in own for size in (each if isinstance(each, tuple) else (each,)))


def size_gap(stored: Workload, wanted: Workload) -> SizeGap | None:
    """Gives None unless the sizes are near, and the kernels otherwise read memory in the same way."""
    theirs, ours = sizes_of(stored), sizes_of(wanted)
    if isinstance(wanted, Loops):
        gap = Gap() if _without_sizes(stored) == _without_sizes(wanted) else None
    else:
        # A schedule for one format of weights is refitted to another, as it is to other sizes.
        gap = gap_between(stored, wanted, ignoring=(*_SIZES, "mask", "weight_format"))
    if not gap or not gap.keeps_the_loops or len(theirs) != len(ours):
        return None
    pairs, values = list(dict.fromkeys(zip(theirs, ours, strict=True))), {}
    if not (stored.symbols and wanted.symbols):
        ranged = [pair if stored.symbols else pair[::-1] for pair in pairs]
        values = {x.name: max(x.low, min(number, x.high)) for size, number in ranged if (x := _bare(size))}
        if len(values) < len(stored.symbols + wanted.symbols):
            return None
    pairs = [(value_of(a, values), value_of(b, values)) for a, b in pairs]
    doublings = sum(_doublings(*pair) for pair in pairs)
    if min(map(greatest, pairs[0])) >= _MANY_ROWS:
        doublings -= _doublings(*pairs[0]) / 2
    if doublings > MAX_DOUBLINGS:
        return None
    words = [f"sizes: {_spelled_sizes(wanted)} here, {_spelled_sizes(stored)} there"] if theirs != ours else []
    if (formats := [getattr(each, "weight_format", None) for each in (wanted, stored)])[0] != formats[1]:
        words.append("weight format: {} here, {} there".format(*(each or "none" for each in formats)))
    return SizeGap(gap.aspects, (*words, *gap.words), doublings, values)


def _bare(size: Dim) -> Symbol | None:
    return size.symbol if isinstance(size, Size) else None


def _doublings(a: Dim, b: Dim) -> float:
    """How far apart two sizes are. Ranges that overlap are not apart at all."""
    return max(0.0, *(math.log2(max(least(x), 1) / max(greatest(y), 1)) for x, y in ((a, b), (b, a))))


def _spelled_sizes(workload: Workload) -> str:
    sizes = workload.output.shape if isinstance(workload, Loops) else sizes_of(workload)
    sizes = sizes[:-1] if getattr(workload, "batch", 0) == 1 and isinstance(workload, Fused) else sizes
    return "x".join(symbol.range if (symbol := _bare(size)) else str(size) for size in sizes)


def _without_sizes(workload: Workload) -> str:
    """A loop nest's spec, with one mark in place of each size, number and range."""
    options = [each for each in str(workload).split(":")[2:] if not re.fullmatch(r"\w+=[0-9]+\.\.[0-9]*", each)]
    return re.sub(r"#([*+]#)+", "#", re.sub(r"\bs?[0-9]+\b", "#", ":".join(options)))


def spec_prefix(workload: Workload) -> str:
    """The operator and the sizes. The spec of every near workload begins with them."""
    return ":".join(str(workload).split(":")[:2])


def has_near_workloads(workload: Workload) -> bool:
    return not _ASPECTS.keys().isdisjoint(_values(workload))


def gap_between(stored: Workload, wanted: Workload, ignoring: Collection[str] = ()) -> Gap | None:
    """Gives None if they are not near."""
    if type(stored) is not type(wanted):
        return None
    theirs, ours = _values(stored), _values(wanted)
    aspects, words = [], {}
    for name in (name for name in ours if ours[name] != theirs[name] and name not in ignoring):
        aspect = _ASPECTS.get(name)
        if aspect is None or (aspect is Aspect.ALLOWANCE and theirs[name]):
            return None  # A winner among more algorithms may be one that rounds differently, or calls a library.
        if name == "const" and theirs[name]:
            aspect = Aspect.PACKING
        elif name == "tb" and ours.get("const"):
            aspect = Aspect.WEIGHTS
        aspects.append(aspect)
        label = "epilogue" if aspect is Aspect.EPILOGUE else name.replace("_", " ")
        words[label] = f"{label}: {_spelled(wanted, name)} here, {_spelled(stored, name)} there"
    return Gap(tuple(sorted(aspects, reverse=True)), tuple(words.values()))


def adapt(winner: Knobs, source: Space, space: Space, wanted: Workload, gap: Gap) -> Knobs:
    """A legal schedule in `space` that has as much of the winner of `source` as carries over, and else the default.

    A schedule that is merely legal can be several times slower than the default, as when its vectors run across the
    other layout's rows. The two defaults tell what carries over, without naming any knob. They come from the same
    reasoning, so the first knob on which they disagree is one that the gap bears on. The knobs after it were tuned
    for that other choice, so nothing is taken from there on.
    """
    if not space.understands(winner):
        raise ScheduleError("its schedule is for another family of kernels")
    if gap.keeps_the_loops:
        return space.nearest(winner)
    if Aspect.PACKING in gap.aspects:
        return space.default  # The winner's blocks were chosen when packing cost nothing, and may now repeat it.
    changes_layout = Aspect.LAYOUT in gap.aspects
    if changes_layout and isinstance(wanted, Conv2d) and wanted.is_depthwise:
        return space.default  # Its knobs count axes by their places, which the layout changes.
    tuned, their_default = source.menu.chosen(winner), source.menu.chosen(source.default)
    our_default = space.menu.chosen(space.default)
    carried = {}
    for name in (name for name in space.dimensions if name in source.dimensions):
        if their_default[name] != our_default[name]:
            break
        carried[name] = tuned[name]
    # A knob that is not a size chooses a way of reading memory, and the winner's sizes only suit its own ways.
    ways = {name: value for name, value in carried.items() if isinstance(value, str | bool)}
    if changes_layout and not ways.items() <= our_default.items():
        return space.default
    mixed = space.menu.schedule({name: carried.get(name, our_default[name]) for name in space.dimensions})
    schedule = space.nearest(mixed)
    return schedule if ways.items() <= space.menu.chosen(schedule).items() else space.default


@lru_cache(maxsize=4096)
def parsed(spec: str) -> Workload | None:
    """Gives None for a spec that only a later version can read."""
    try:
        return parse_spec(spec)
    except SpecError:
        return None


def _values(workload: Any) -> Mapping[str, Any]:
    return {each.name: getattr(workload, each.name) for each in fields(workload) if each.compare}


def _spelled(workload: Workload, option: str) -> str:
    if isinstance(workload, Fused) and _ASPECTS[option] is Aspect.EPILOGUE:
        if workload.formula:
            return show(workload.formula)
        options = [name for name in ("bias", "residual") if getattr(workload, name)]
        return ":".join(filter(None, [*options, workload.activation])) or "none"
    value = getattr(workload, option)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value or "none")
