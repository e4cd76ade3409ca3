"""Entering a campaign's keys in the database, and reading where each of them stands.

There may be 100,000 keys and only seconds to tune them, so this takes a few queries in all, and builds no space.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from tilewright.compiler.staleness import is_stale
from tilewright.database import queries
from tilewright.database.records import Record, goal_columns, key_and_goal, key_columns, key_values, timestamp
from tilewright.database.store import Store
from tilewright.database.uses import NO_COUNT, Use, use_record
from tilewright.frontends.tally import Tally
from tilewright.ir.custom import Custom
from tilewright.schedules.key import Key

from .standing import Standing

MAX_COUNT = 2**62
"""SQLite's integers have 64 bits."""


def enrol(store: Store, keys: Sequence[Key], tally: Tally) -> list[Standing]:
    """Store the counts and names that the sources state. What they leave unsaid stays as it was stored."""
    columns = [key_columns(key) | goal_columns(key) for key in keys]
    where = queries.Filter(workloads=[each["workload"] for each in columns])
    known_uses = queries.uses(store, where)
    contenders: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    for row in queries.contenders(store, where):
        contenders[key_and_goal(row)].append(row)

    standings, statements, now = [], [], timestamp(datetime.now(UTC))
    for key, own in zip(keys, columns, strict=True):
        use = known_uses.get(key_values(own), Use())
        count = min(tally.counts[key.workload], MAX_COUNT)
        new_count = count if key.workload in tally.stated else NO_COUNT
        new_name = tally.name(key.workload)
        if not use.agrees_with(new_count, new_name):
            statements.append(use_record(own, new_count, new_name, now))
        weight = use.count if use.count_stated and new_count == NO_COUNT else count
        standings.append(_standing(key, weight, contenders.get(key_and_goal(own), [])))

    with store.writing():
        store.add("uses", statements)
        store.add_kernel_flops(
            {str(key.workload): key.workload.flops for key in keys if isinstance(key.workload, Custom)}
        )
    return standings


def _standing(key: Key, count: int, contenders: Sequence[Record]) -> Standing:
    standing = Standing(key, count)
    if contenders:
        winner = min(contenders, key=lambda row: row["ratio"])
        standing.trials = winner["logged"]
        standing.note_winner(winner)
        standing.is_settled = len(contenders) == 1 and not is_stale(winner)
        standing.has_unraced_trials = bool(winner["has_unraced_trials"])
    return standing
