"""Reading stored trials as lessons for the cost model."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilewright.backends.registry import space_for
from tilewright.codegen.probes import ANCHOR_VERSION
from tilewright.database.records import Record, read_knobs, to_json
from tilewright.database.store import Store
from tilewright.ir.custom import Custom
from tilewright.ir.errors import Error, ScheduleError
from tilewright.ir.spec import parse_spec
from tilewright.schedules.choices import Choices, choice_space
from tilewright.schedules.key import Key, Setting
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

_STORED_TRIALS = "SELECT key, count(*) AS count FROM trials GROUP BY key"
_TRIALS_OF_WINNERS = "SELECT key, max(trials) AS count FROM promotions WHERE ratio IS NOT NULL GROUP BY key"


@dataclass
class Shelf:
    """One key's stored trials, and which of them have been read."""

    number: int
    key: Key
    space: Space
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
        return legal_times(self.space, (exact.get(row["schedule"], row) for row in current))


def legal_times(space: Space, rows: Iterable[Record]) -> dict[Knobs, float]:
    times = {}
    for row in rows:
        with contextlib.suppress(ScheduleError):
            if isinstance(row["ratio"], float) and 1e-30 < row["ratio"] < 1e30:
                times[space.read(read_knobs(row["schedule"]))] = row["ratio"]
    return times


class Archive:
    """The keys of a database that have been measured, and whose spaces this installation can build."""

    def __init__(self, store: Store, with_kernels: bool = False) -> None:
        """`with_kernels` includes users' own kernels. Without their source, their trials can be ranked but not run."""
        self._store, self._with_kernels = store, with_kernels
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
        self.open(sorted(new, key=lambda number: -effort[number])[:most_new])
        shelves = [shelf for _, shelf in sorted(self._shelves.items()) if shelf]
        for shelf in shelves:
            shelf.stored = stored.get(shelf.number, 0)
        return shelves

    def open(self, numbers: Sequence[int]) -> list[Shelf]:
        """The keys with these numbers, less those that cannot be read."""
        self._shelves.update({number: self._open(number) for number in numbers if number not in self._shelves})
        return [shelf for number in sorted(numbers) if (shelf := self._shelves[number])]

    def _open(self, number: int) -> Shelf | None:
        (row,) = self._store.select("SELECT * FROM keys WHERE key = ?", [number])
        try:
            setting = Setting.resolve(row["target"], row["threads"], row["cache"])
            key = Key(workload := parse_spec(row["workload"]), setting)
            if isinstance(workload, Custom):
                return Shelf(number, key, self._tried_space(workload)) if self._with_kernels else None
            return Shelf(number, key, space_for(key))
        except Error:
            return None

    def _tried_space(self, kernel: Custom) -> Space:
        """A kernel's features are its choices, so the values that were tried on any shape make a space for it."""
        name = f"{kernel.name}@{kernel.digest}"
        sql = "SELECT schedule FROM log WHERE workload GLOB ? GROUP BY schedule ORDER BY max(created) DESC"
        rows = self._store.select(sql, [f"{kernel.operator}:{name}:*"])
        tried = [Choices.from_knobs(read_knobs(row["schedule"])).knobs() for row in rows]
        if not tried:
            raise ScheduleError(f"{name} has no trials")
        # The author may have changed the choices' types between campaigns. The latest ones hold.
        types = {knob: type(value) for knob, value in tried[0].items()}
        choices = {
            knob: sorted({each[knob] for each in tried if type(each.get(knob)) is kind}) for knob, kind in types.items()
        }
        return choice_space(name, choices)
