"""How often users' programs call each key, and what they name it.

A row of the `uses` table states a count, a name or both. Of a key's rows, the latest that states a count gives the
count, and the latest that states a name gives the name. That rule does not depend on the order of merging.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from .records import KeyValues, Record, key_values, to_json
from .schema import KEY_COLUMNS

NO_COUNT = 0
"""In the `count` column, for a row that only states a name."""


@dataclass
class Use:
    """What is known of one key, and when each part was stated. A time is None if that part never was."""

    count: int = 1
    name: str = ""
    count_stated: str | None = None
    name_stated: str | None = None

    def agrees_with(self, count: int, name: str) -> bool:
        """Whether a row with this count and name would state nothing new."""
        has_count = count == NO_COUNT or (count == self.count and self.count_stated is not None)
        return has_count and name in ("", self.name)

    def records(self, key: Record) -> list[Record]:
        """Rows that state this, for the key with these columns."""
        if self.count_stated and self.count_stated == self.name_stated:
            return [use_record(key, self.count, self.name, self.count_stated)]
        records = []
        if self.count_stated:
            records.append(use_record(key, self.count, "", self.count_stated))
        if self.name_stated:
            records.append(use_record(key, NO_COUNT, self.name, self.name_stated))
        return records


def use_record(key: Record, count: int, name: str, created: str) -> Record:
    """Its id is a hash of its content, so a row that travels through an export is known again when it is merged."""
    record = {column: key[column] for column in KEY_COLUMNS} | {"count": count, "name": name, "created": created}
    return record | {"id": hashlib.sha256(to_json(record).encode()).hexdigest()[:20]}


def latest_uses(rows: Iterable[Record]) -> dict[KeyValues, Use]:
    """By key, from rows that have their keys' columns."""
    uses: dict[KeyValues, Use] = {}
    for row in sorted(rows, key=lambda row: (row["created"], row["count"], row["name"])):
        use = uses.setdefault(key_values(row), Use())
        if _states_count(row):
            use.count, use.count_stated = row["count"], row["created"]
        if row["name"]:
            use.name, use.name_stated = row["name"], row["created"]
    return uses


def _states_count(row: Record) -> bool:
    if (row["count"], row["name"]) == (1, ""):
        # Earlier versions wrote such a row, under a random id, for every bare spec. It must not hide a real count.
        return bool(row["id"] == use_record(row, 1, "", row["created"])["id"])
    return bool(row["count"] != NO_COUNT)
