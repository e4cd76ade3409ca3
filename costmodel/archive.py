"""Reading stored trials as lessons for the cost model."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from tilewright.backends.registry import backend_for, space_for
from tilewright.codegen.probes import ANCHOR_VERSION
from tilewright.database.records import Record, read_knobs, to_json
from tilewright.database.store import Store
from tilewright.ir.errors import Error, ScheduleError
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting
from tilewright.schedules.knobs import Knobs

_STORED_TRIALS = "SELECT key, count(*) AS count FROM trials GROUP BY key"
_TRIALS_OF_WINNERS = "SELECT key, max(trials) AS count FROM promotions WHERE ratio IS NOT NULL GROUP BY key"


@dataclass
class Shelf:
    """One key's stored trials, and which of them have been read."""

    number: int
    key: Key
    stored: int = 0
    read: set[int] = field(default_factory=set)

    def take(self, store: Store, count: int) -> dict[Knobs, float]:
        """The times of up to `count` unread trials: the fastest quarter, and the rest at random.

        A re-timing is more exact than a trial, and overrides it.
        """
        rows: list[Record] = []
        for order, limit in (("ratio IS NULL, ratio", count // 4), ("id", count - count // 4)):
            rows += store.select(
                f"""SELECT rowid, schedule, ratio, anchor_version FROM trials WHERE key = ?
                    AND rowid NOT IN (SELECT value FROM json_each(?)) ORDER BY {order} LIMIT ?""",
                [self.number, to_json(list(self.read)), limit],
            )
            self.read.update(row["rowid"] for row in rows)
        sql = "SELECT schedule, avg(ratio) AS ratio FROM retimings WHERE key = ? AND anchor_version = ? GROUP BY 1"
        exact = {row["schedule"]: row for row in store.select(sql, [self.number, ANCHOR_VERSION])}
        current = (row for row in rows if row["anchor_version"] == ANCHOR_VERSION)
        return legal_times(self.key, (exact.get(row["schedule"], row) for row in current))


def legal_times(key: Key, rows: Iterable[Record]) -> dict[Knobs, float]:
    space, times = space_for(key), {}
    for row in rows:
        with contextlib.suppress(ScheduleError):
            if isinstance(row["ratio"], float) and 1e-30 < row["ratio"] < 1e30:
                times[space.read(read_knobs(row["schedule"]))] = row["ratio"]
    return times


class Archive:
    """The keys of a database that have been measured, and whose spaces this installation can build."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._shelves: dict[int, Shelf | None] = {}
        """By the key's number. None marks a key that cannot be read."""

    def shelves(self, least_trials: int = 1, most_new: int | None = None) -> list[Shelf]:
        """The keys with at least so many trials, including what other campaigns have added since the last call.

        Opening a key takes time, so one call opens at most `most_new`, those with the most trials first.
        """
        stored = {row["key"]: row["count"] for row in self._store.select(_STORED_TRIALS)}
        # A winner that came from an export has none of its trials here, but is worth as much as an example.
        made = {row["key"]: row["count"] for row in self._store.select(_TRIALS_OF_WINNERS)}
        effort = {number: max(stored.get(number, 0), made.get(number, 0)) for number in stored.keys() | made.keys()}
        new = [number for number, trials in effort.items() if trials >= least_trials and number not in self._shelves]
        for number in sorted(new, key=lambda number: -effort[number])[:most_new]:
            self._shelves[number] = self._open(number)
        shelves = [shelf for _, shelf in sorted(self._shelves.items()) if shelf]
        for shelf in shelves:
            shelf.stored = stored.get(shelf.number, 0)
        return shelves

    def _open(self, number: int) -> Shelf | None:
        (row,) = self._store.select("SELECT * FROM keys WHERE key = ?", [number])
        try:
            setting = Setting.resolve(row["target"], row["threads"], row["cache"])
            workload = backend_for(setting.target).accept(parse_spec(row["workload"]))
        except Error:
            return None
        return Shelf(number, Key(workload, setting))
