"""Entering a campaign's keys in the database, and reading where each of them stands.

There may be 100,000 keys and only seconds to tune them, so this takes a few queries in all, and builds no space.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from tilewright.compiler.lookup import look_up
from tilewright.compiler.staleness import is_stale
from tilewright.database import queries
from tilewright.database.records import Record, key_and_goal, key_values, timestamp
from tilewright.database.store import Store
from tilewright.database.uses import NO_COUNT, Use, use_record
from tilewright.frontends.tally import Tally
from tilewright.ir.custom import Custom
from tilewright.ir.errors import Error
from tilewright.schedules.key import Key

from .standing import Standing

MAX_COUNT = 2**62
"""SQLite's integers have 64 bits."""


def enrol(store: Store, keys: Sequence[Key], tally: Tally) -> list[Standing]:
    """Store the counts and names that the sources state. What they leave unsaid stays as it was stored."""
    standings = [Standing(key, min(tally.counts[key.workload], MAX_COUNT)) for key in keys]
    where = queries.Filter(workloads=[each.columns["workload"] for each in standings])
    known_uses = queries.uses(store, where)
    contenders: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    for row in queries.contenders(store, where):
        contenders[key_and_goal(row)].append(row)

    statements, now = [], timestamp(datetime.now(UTC))
    for standing in standings:
        workload, columns = standing.key.workload, standing.columns
        use = known_uses.get(key_values(columns), Use())
        new_count = standing.count if workload in tally.stated else NO_COUNT
        new_name = tally.name(workload)
        if not use.agrees_with(new_count, new_name):
            statements.append(use_record(columns, new_count, new_name, now))
        if use.count_stated and new_count == NO_COUNT:
            standing.count = use.count
        if own := contenders.get(key_and_goal(columns)):
            _resume(standing, own)

    store.add("uses", statements)
    store_kernel_flops(store, keys)
    return standings


def enrol_fixed_sizes(store: Store, counts: Mapping[Key, int], standings: Sequence[Standing]) -> list[Standing]:
    """What the campaign searches: the standings that have no range, and these keys, which stand for the others."""
    searched = {each.key: each for each in standings if not each.key.workload.symbols}
    for key in counts.keys() & searched.keys():
        searched[key].count += counts[key]
    tally = Tally(Counter({key.workload: count for key, count in counts.items()}))
    new = [key for key in counts if key not in searched]
    return [*searched.values(), *(enrol(store, new, tally) if new else ())]


def store_kernel_flops(store: Store, keys: Sequence[Key]) -> None:
    """Store the operations of users' own kernels, which the report needs and cannot count without their source.

    A block that overhangs its array adds operations that are no part of the job. So a kernel is counted under its
    default and under its winner, and the database keeps the least.
    """
    for key in keys:
        if isinstance(kernel := key.workload, Custom):
            with contextlib.suppress(Error):  # The campaign reports a kernel that cannot be compiled.
                winning = kernel.definition.program(look_up(store, key).schedule.knobs())
                store.add_kernel_flops({str(kernel): min(kernel.flops, winning.flops)})


def winners_of(store: Store, standings: Sequence[Standing]) -> list[Record]:
    """The rows of `tilewright best` for exactly these keys and goals."""
    winners = queries.best(store, queries.Filter(workloads=[each.columns["workload"] for each in standings]), is_stale)
    wanted = {key_and_goal(each.columns) for each in standings}
    return [winner for winner in winners if key_and_goal(winner) in wanted]


def _resume(standing: Standing, contenders: Sequence[Record]) -> None:
    winner = min(contenders, key=lambda row: row["ratio"])
    standing.trials = winner["logged"]
    standing.note_winner(winner)
    standing.is_settled = len(contenders) == 1 and not is_stale(winner)
    standing.has_unraced_trials = bool(winner["has_unraced_trials"])
