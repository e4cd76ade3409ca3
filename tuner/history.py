"""What the database knows of one key. A campaign keeps no other memory, so it can stop and go on anywhere."""

import json
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from tilewright.backends.registry import backend_for
from tilewright.codegen.probes import ANCHOR_VERSION
from tilewright.database.records import Record, goal_columns, key_columns, read_knobs, write_schedule
from tilewright.database.schema import counts_within
from tilewright.database.store import KEY_OF, Store
from tilewright.ir.errors import ScheduleError
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

LESSONS = 200
"""The search learns from this many of the fastest trials, and as many of the latest."""

_FITS = "coalesce(workspace_bytes <= :cap, 1)"
_FOR_GOAL = f"key = {KEY_OF} AND objective = :objective AND max_workspace IS :max_workspace"


@dataclass(frozen=True)
class Incumbent:
    schedule: Knobs
    record: Record


class History:
    """Trials that need more workspace than the goal allows belong to other goals, and do not count."""

    def __init__(self, store: Store, key: Key, space: Space) -> None:
        self._store, self._space = store, space
        self._columns = key_columns(key) | goal_columns(key) | {"cap": space.max_workspace}
        self._version = backend_for(key.setting.target).version
        self._tried: set[int] = set()
        self._position = 0
        self.trials = 0
        self.catch_up()

    def catch_up(self) -> None:
        """Take note of the trials stored since the last look, by this campaign or another."""
        sql = f"""SELECT rowid, schedule, generator_version, {counts_within(":cap")} AS fits FROM trials
            WHERE key = {KEY_OF} AND rowid > :position"""
        for row in self._store.select(sql, self._columns | {"position": self._position}):
            text = row["schedule"]
            if row["generator_version"] != self._version and (schedule := self._legal(text)):
                text = write_schedule(schedule)  # With the knobs that were added since.
            self._tried.add(hash(text))
            self._position = max(self._position, row["rowid"])
            self.trials += row["fits"]

    def was_tried(self, schedule: Knobs) -> bool:
        return hash(write_schedule(schedule)) in self._tried

    def times(self) -> dict[Knobs, float]:
        """Ratios to the anchor, infinite for a failure. A re-timing is more exact than a trial, and overrides it."""
        trials = f"SELECT schedule, ratio, anchor_version FROM trials WHERE key = {KEY_OF} AND {_FITS}"
        rows = self._select(f"{trials} ORDER BY rowid DESC LIMIT {LESSONS}")[::-1]
        rows += self._select(f"{trials} AND status = 'ok' ORDER BY ratio LIMIT {LESSONS}")
        texts = {row["schedule"]: row["ratio"] or math.inf for row in rows if row["anchor_version"] == ANCHOR_VERSION}
        times = {schedule: time for text, time in texts.items() if (schedule := self._legal(text))}
        return times | self.retimed()

    def quickest(self) -> list[Knobs]:
        """The trials that took the fewest seconds, whatever the anchor did meanwhile."""
        rows = self._select(
            f"SELECT schedule FROM trials WHERE key = {KEY_OF} AND status = 'ok' AND {_FITS} ORDER BY seconds LIMIT 4"
        )
        return [schedule for row in rows if (schedule := self._legal(row["schedule"]))]

    def retimed(self) -> dict[Knobs, float]:
        ratios = defaultdict(list)
        for row in self._select(f"SELECT schedule, ratio, generator_version FROM retimings WHERE key = {KEY_OF}"):
            if row["generator_version"] == self._version:
                ratios[row["schedule"]].append(row["ratio"] or math.inf)
        return {
            schedule: math.inf if math.inf in values else statistics.median(values)
            for text, values in ratios.items()
            if (schedule := self._legal(text))
        }

    def incumbents(self) -> list[Incumbent]:
        """The winner, then its rivals from merged databases. Those that are no longer legal are left out."""
        contenders = f"SELECT * FROM keys JOIN contenders USING (key) WHERE {_FOR_GOAL}"
        rows = self._select(f"{contenders} AND ratio IS NOT NULL ORDER BY ratio, id")
        return [Incumbent(schedule, row) for row in rows if (schedule := self._legal(row["schedule"]))]

    def predictions(self) -> dict[str, Knobs | None]:
        """By id, those that nothing has replaced. One that is no longer legal is None."""
        rows = self._select(f"SELECT id, schedule FROM contenders WHERE {_FOR_GOAL} AND ratio IS NULL")
        return {row["id"]: self._legal(row["schedule"]) for row in rows}

    def promotion_ids(self) -> list[str]:
        """Every promotion that a new one replaces, including those known only by having been replaced."""
        rows = self._select(f"SELECT id, replaces FROM promotions WHERE {_FOR_GOAL} AND model = ''")
        return sorted({str(each) for row in rows for each in (row["id"], *json.loads(row["replaces"]))})

    def _select(self, sql: str) -> list[Record]:
        return self._store.select(sql, self._columns)

    def _legal(self, text: str) -> Knobs | None:
        try:
            return self._space.read(read_knobs(text))
        except ScheduleError:
            return None
