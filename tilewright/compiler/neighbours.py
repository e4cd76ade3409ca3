"""The winners from which a key with no record can borrow: at nearby sizes, over a range, or for a related target."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from tilewright.backends.registry import space_for
from tilewright.database.records import Record, read_knobs, to_json
from tilewright.database.store import Store
from tilewright.ir.errors import Error, ScheduleError, TargetError
from tilewright.ir.workload import Workload
from tilewright.schedules.goal import Goal
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.ranges.cover import Cover
from tilewright.schedules.ranges.menu import CoverMenu
from tilewright.targets.lookup import resolve_target
from tilewright.targets.target import CpuTarget, Target

from .nearness import MAX_DOUBLINGS, SizeGap, parsed, size_gap, sizes_of

_OTHER_TARGET = 0.5
"""A winner for a related target counts as this many doublings of a size away."""
_WINDOW = 100


@dataclass(frozen=True)
class Loan:
    record: Record
    stored: Knobs
    schedule: Knobs
    """The stored schedule, fitted to the key that borrows it."""
    differences: tuple[str, ...]


def borrow(store: Store, key: Key) -> Loan | None:
    """The nearest measured winner for the same threads that gives this key a legal schedule."""
    setting, offers = key.setting, []
    near = dict(_near_workloads(store, key.workload))
    if not near:
        return None
    sql = """SELECT * FROM keys CROSS JOIN contenders USING (key)
        WHERE workload IN (SELECT value FROM json_each(?)) AND threads = ? AND ratio IS NOT NULL"""
    for record in store.select(sql, [to_json(list(near)), setting.threads]):
        workload, gap = near[record["workload"]]
        target = setting.target if record["target"] == setting.target.name else _related(setting.target, record)
        if target and setting.goal.may_borrow_from(Goal(record["objective"], record["max_workspace"])):
            distance = gap.doublings + _OTHER_TARGET * (target is not setting.target)
            rank = (distance, gap.aspects, record["cache"] != setting.cache, record["workload"], record["ratio"])
            offers.append((rank, record, Key(workload, replace(setting, target=target, goal=Goal())), gap))
    for _, record, lender, gap in sorted(offers, key=lambda offer: offer[0]):
        with contextlib.suppress(Error):
            stored, schedule = _fitted(space_for(lender).read(read_knobs(record["schedule"])), lender, key, gap.values)
            targets = [f"target: {setting.target.name} here, {record['target']} there"]
            is_elsewhere = lender.setting.target is not setting.target
            return Loan(record, stored, schedule, (*gap.words, *targets * is_elsewhere))
    return None


def _near_workloads(store: Store, wanted: Workload) -> Iterator[tuple[str, tuple[Workload, SizeGap]]]:
    """It reads a few windows of the index of the keys, so the size of the database does not matter."""
    if not (sizes := sizes_of(wanted.typical)):
        return
    # Specs are in the order of their text. Ranges mostly begin with 0 or 1, and named sizes with an s.
    firsts = [sizes[0] // 2, 2 * sizes[0], "1..", "s"]
    centres = {str(wanted), str(wanted.typical), *(f"{wanted.operator}:{first}" for first in firsts)}
    # The semicolon is the character after the colon.
    windows = (
        "workload >= :centre AND workload < :operator || ';' ORDER BY workload",
        "workload < :centre AND workload > :operator || ':' ORDER BY workload DESC",
    )
    specs = {
        row["workload"]
        for centre, window in itertools.product(centres, windows)
        for row in store.select(
            f"SELECT DISTINCT workload FROM keys WHERE {window} LIMIT {_WINDOW}",
            {"centre": centre, "operator": wanted.operator},
        )
    }
    own = _spelled_sizes(str(wanted))
    for spec in specs:
        may_be_near = _doublings(own, _spelled_sizes(spec)) <= 2 * MAX_DOUBLINGS  # That spares parsing most of them.
        if may_be_near and (stored := parsed(spec)) and (gap := size_gap(stored, wanted)):
            yield spec, (stored, gap)


def _spelled_sizes(spec: str) -> list[int]:
    """The sizes after the operator's name, with 0 for each that is not a plain number."""
    return [int(each) if re.fullmatch("[0-9]{1,18}", each) else 0 for each in spec.split(":")[1].split("x")]


def _doublings(ours: Sequence[int], theirs: Sequence[int]) -> float:
    return sum(abs(math.log2(a / b)) for a, b in set(zip(ours, theirs, strict=False)) if a and b)


def _related(target: Target, record: Record) -> Target | None:
    """A record's target, if it has the same vector registers. Such processors want much the same tiles."""
    try:
        other = resolve_target(record["target"])
    except TargetError:
        return None
    if not isinstance(target, CpuTarget) or not isinstance(other, CpuTarget):
        return None
    return other if (other.unit, other.vector_bits) == (target.unit, target.vector_bits) else None


def _fitted(winner: Knobs, lender: Key, key: Key, values: Mapping[str, int]) -> tuple[Knobs, Knobs]:
    """The part of a winner that applies, and the schedule that it gives a key. Raises an `Error` if it gives none."""
    space = space_for(key)
    if lender.setting.target is not key.setting.target:
        # One target may have an instruction for these types that the other lacks.
        there = space_for(Key(key.workload.typical, lender.setting))
        if not space_for(Key(key.workload.typical, key.setting)).offers_the_same(there):
            raise ScheduleError("the targets have different instructions for it")
    if key.workload.symbols:
        menu = cast(CoverMenu, space.menu)
        cover = winner if isinstance(winner, Cover) else menu.around(winner, values[menu.symbol.name])
        space.plan(cover)
        return cover, cover
    if isinstance(winner, Cover):
        winner = next((x for x in winner.pieces if values[winner.by] <= x.up_to), winner.pieces[-1]).schedule
    if not space.understands(winner):
        raise ScheduleError("its schedule is for another family of kernels")
    return winner, space.nearest(winner)
