"""How two workloads with the same arithmetic differ, and what one's winner says about the other's schedule."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

from tilewright.ir.conv2d import Conv2d
from tilewright.ir.errors import ScheduleError
from tilewright.ir.notation import show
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
    **dict.fromkeys(("ta", "tb", "layout", "bshd"), Aspect.LAYOUT),
}
"""By the name of a workload's field. Workloads that differ in any other field are not near."""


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


def spec_prefix(workload: Workload) -> str:
    """The operator and the sizes. The spec of every near workload begins with them."""
    return ":".join(str(workload).split(":")[:2])


def has_near_workloads(workload: Workload) -> bool:
    return not _ASPECTS.keys().isdisjoint(_values(workload))


def gap_between(stored: Workload, wanted: Workload) -> Gap | None:
    """Gives None if they are not near."""
    if type(stored) is not type(wanted):
        return None
    theirs, ours = _values(stored), _values(wanted)
    aspects, words = [], {}
    for name in (name for name in ours if ours[name] != theirs[name]):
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


def _values(workload: Any) -> Mapping[str, Any]:
    return {field.name: getattr(workload, field.name) for field in fields(workload) if field.compare}


def _spelled(workload: Workload, field: str) -> str:
    if isinstance(workload, Fused) and _ASPECTS[field] is Aspect.EPILOGUE:
        if workload.formula:
            return show(workload.formula)
        options = [name for name in ("bias", "residual") if getattr(workload, name)]
        return ":".join(filter(None, [*options, workload.activation])) or "none"
    value = getattr(workload, field)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value or "none")
