"""The questions that users ask of a database: which schedules won, and what was tried."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from typing import Any

from tilewright.ir.arguments import one_of, whole_number
from tilewright.ir.errors import Error, TargetError, quote
from tilewright.ir.spec import OPERATORS
from tilewright.ir.units import parse_bytes
from tilewright.schedules.goal import OBJECTIVES
from tilewright.schedules.key import CACHE_MODES
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.lookup import resolve_target

from .exports import FindingLine, Line
from .records import STATUSES, KeyValues, Record, key_and_goal, key_values, timestamp, to_json
from .schema import counts_within
from .store import Store
from .tables import TABLES, Table
from .uses import Use, latest_uses

BEST_COLUMNS = (
    *("workload", "target", "threads", "cache", "schedule", "seconds", "gain", "trials", "stale"),
    *("origin", "objective", "max_workspace"),
    *("ratio", "workspace_bytes", "code_hash", "machine", "created", "id"),
    *("count", "name"),
)
LOG_COLUMNS = (
    *("workload", "target", "threads", "cache", "schedule", "status", "seconds", "detail", "strategy"),
    *("ratio", "workspace_bytes", "code_hash", "machine", "created", "id"),
)

_IS_LISTED = "workload IN (SELECT value FROM json_each(:workloads))"


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Each field narrows a query only if it is given."""

    workloads: Sequence[str] | None = None
    operator: str | None = None
    target: str | None = None
    threads: int | None = None
    cache: str | None = None
    objective: str | None = None
    max_workspace: int | str | None = None
    status: str | None = None
    since: str | date | None = None
    until: str | date | None = None

    def sql(self, store: Store, of_winners: bool = False) -> tuple[str, Record]:
        """A condition and its named parameters.

        Each goal has its own winners, but all goals share their trials. So for trials, the objective is ignored and a
        cap only leaves out those that need more workspace.
        """
        for_goal, capped = "objective = :objective", "max_workspace = :max_workspace"
        if not of_winners:
            for_goal, capped = "1", "coalesce(workspace_bytes <= :max_workspace, 1)"
        tests: dict[str, tuple[str, Callable[[Any], object]]] = {
            "workloads": (_IS_LISTED, to_json),
            "operator": ("workload GLOB :operator || ':*'", lambda name: one_of("operator", name, OPERATORS)),
            "target": ("target = :target", lambda name: _target_name(store, name)),
            "threads": ("threads = :threads", lambda count: whole_number("threads", count, 1, MAX_THREADS)),
            "cache": ("cache = :cache", lambda mode: one_of("cache", mode, CACHE_MODES)),
            "objective": (for_goal, lambda name: one_of("objective", name, OBJECTIVES)),
            "max_workspace": (capped, lambda cap: parse_bytes("max_workspace", cap)),
            "status": ("status = :status", lambda status: one_of("status", status, STATUSES)),
            "since": ("created >= :since", start_of),
            "until": ("created < :until", end_of),
        }
        given = {name: value for name, value in vars(self).items() if value is not None}
        condition = " AND ".join(tests[name][0] for name in given) or "1"
        return condition, {name: tests[name][1](value) for name, value in given.items()}


def winners(store: Store, where: Filter) -> list[Record]:
    """The winning promotions as stored, with the present counts of the trials that their goals allow."""
    condition, parameters = where.sql(store, of_winners=True)
    rows = store.select(
        f"""SELECT *, {_logged_for("winners")} AS logged FROM winners WHERE {condition}
            ORDER BY workload, target, threads, cache, objective, max_workspace""",
        parameters,
    )
    return [row | {"trials": max(row["trials"], row["logged"])} for row in rows]


def winners_before(store: Store, where: Filter, moment: str | date) -> list[Record]:
    """For each key and goal, the last promotion before a moment."""
    condition, parameters = replace(where, until=start_of(moment)).sql(store, of_winners=True)
    sql = f"SELECT * FROM keys JOIN promotions USING (key) WHERE model = '' AND {condition} ORDER BY created, id"
    return list({key_and_goal(row): row for row in store.select(sql, parameters)}.values())


def contenders(store: Store, where: Filter) -> list[Record]:
    """The measured promotions that nothing has replaced, with what a campaign needs in order to resume.

    `logged` counts the trials that the goal allows. `has_unraced_trials` says that the key's last trial came after
    its last race.
    """
    condition, parameters = where.sql(store, of_winners=True)
    last_trial = "SELECT created FROM trials WHERE trials.key = keys.key ORDER BY rowid DESC LIMIT 1"
    last_race = "SELECT created FROM retimings WHERE retimings.key = keys.key ORDER BY rowid DESC LIMIT 1"
    return store.select(
        f"""SELECT *, {_logged_for("contenders")} AS logged,
                ({last_trial}) > coalesce(({last_race}), '') AS has_unraced_trials
            FROM keys JOIN contenders USING (key) WHERE ratio IS NOT NULL AND {condition}""",
        parameters,
    )


def overrides(store: Store, where: Filter) -> list[Record]:
    condition, parameters = where.sql(store, of_winners=True)
    return store.select(f"SELECT * FROM overrides WHERE {condition}", parameters)


def export_lines(store: Store, where: Filter) -> list[str]:
    """The winners, the models' overrides and the findings that hold, sorted."""
    described, known_uses, flops = machines(store), uses(store, where), store.kernel_flops()
    lines = (
        Line(
            row, described.get(row["machine"], "{}"), known_uses.get(key_values(row), Use()), flops.get(row["workload"])
        )
        for row in (*winners(store, where), *overrides(store, where))
    )
    exported = (table for table in TABLES.values() if table.is_exported)
    found = (FindingLine(table, values) for table in exported for values in findings(store, table, where))
    return sorted(f"{line}\n" for line in (*lines, *found))


def findings(store: Store, table: Table, where: Filter) -> list[Record]:
    """A part of the filter applies only if the table has its column. So a model's findings go with any workloads."""
    columns = {"workloads": "workload", "operator": "workload", "since": "created", "until": "created"}
    applying = {name: value for name, value in vars(where).items() if columns.get(name, name) in table.columns}
    return store.findings_where(table, *Filter(**applying).sql(store, of_winners=True))


def best(store: Store, where: Filter, is_stale: Callable[[Record], bool]) -> list[Record]:
    """The winners as users see them. The caller judges staleness, since that depends on the installed backends."""
    stored, rows = winners(store, where), []
    known_uses = uses(store, Filter(workloads=[winner["workload"] for winner in stored]))
    for winner in stored:
        use = known_uses.get(key_values(winner), Use())
        derived = {"gain": gain(winner), "stale": is_stale(winner), "origin": origin(winner)}
        rows.append(_shown(winner | derived | {"count": use.count, "name": use.name}, BEST_COLUMNS))
    return rows


def origin(winner: Record) -> str:
    return "predicted" if winner["ratio"] is None else "tuned"


def gain(winner: Record) -> float | None:
    """The default schedule's time over the winner's, from the race in which it was promoted."""
    return winner["default_ratio"] / winner["ratio"] if winner["default_ratio"] and winner["ratio"] else None


def statuses(store: Store, where: Filter) -> list[Record]:
    """How many trials ended in each way, and when."""
    condition, parameters = where.sql(store)
    columns = "status, count(*) AS count, min(created) AS first, max(created) AS last"
    return store.select(f"SELECT {columns} FROM log WHERE {condition} GROUP BY status ORDER BY count DESC", parameters)


def trial_counts(store: Store, where: Filter) -> dict[int, int]:
    """The number of trials of each key, by the key's number."""
    condition, parameters = where.sql(store)
    rows = store.select(f"SELECT key, count(*) AS count FROM log WHERE {condition} GROUP BY key", parameters)
    return {row["key"]: row["count"] for row in rows}


def failures(store: Store, where: Filter) -> list[Record]:
    """Failed trials by status and workload, the commonest first, with one example of each."""
    condition, parameters = where.sql(store)
    return store.select(
        f"""SELECT status, workload, count(*) AS count, max(detail) AS detail FROM log
            WHERE status != 'ok' AND {condition} GROUP BY status, workload ORDER BY count DESC LIMIT 100""",
        parameters,
    )


def log(store: Store, where: Filter) -> Iterator[Record]:
    condition, parameters = where.sql(store)
    if where.workloads is not None:
        # Repeating this test on the keys makes SQLite start from those few keys, and not from every trial.
        condition += f" AND trials.key IN (SELECT key FROM keys WHERE {_IS_LISTED})"
    return (_shown(trial, LOG_COLUMNS) for trial in store.scan("trials", condition, parameters))


def uses(store: Store, where: Filter) -> dict[KeyValues, Use]:
    """For the keys that the filter's workloads, operator and setting pick."""
    of_keys = replace(where, objective=None, max_workspace=None, status=None, since=None, until=None)
    condition, parameters = of_keys.sql(store)
    return latest_uses(store.select(f"SELECT * FROM uses JOIN keys USING (key) WHERE {condition}", parameters))


def machines(store: Store) -> dict[str, str]:
    return {row["machine"]: row["description"] for row in store.select("SELECT * FROM machines")}


def _shown(record: Record, columns: Sequence[str]) -> Record:
    row = {column: record[column] for column in columns}
    with contextlib.suppress(ValueError, RecursionError):  # What someone edited by hand is shown as it is.
        row["schedule"] = json.loads(row["schedule"])
    return row


def _logged_for(view: str) -> str:
    """SQL for the number of trials that count for the goal of a promotion in this view."""
    cap = f"CASE objective WHEN 'memory' THEN {view}.workspace_bytes ELSE max_workspace END"
    return f"(SELECT count(*) FROM trials WHERE trials.key = {view}.key AND {counts_within(cap)})"


def _target_name(store: Store, given: str) -> str:
    """A target that the database holds can be asked for even if the plug-in that describes it is not installed."""
    try:
        return resolve_target(given).name
    except TargetError:
        name = str(given).strip().lower()
        if store.select("SELECT 1 FROM keys WHERE target = ? LIMIT 1", [name]):
            return name
        raise


def start_of(moment: str | date) -> str:
    return _moment(moment, whole_day=False)


def end_of(moment: str | date) -> str:
    return _moment(moment, whole_day=True)


def _moment(given: str | date, whole_day: bool) -> str:
    """A time without a zone is local. As an upper bound, a bare date includes that day."""
    text = given.isoformat() if isinstance(given, date) else str(given).strip()
    try:
        moment = datetime.fromisoformat(text)
        return timestamp(moment + timedelta(days=whole_day and len(text) <= len("2000-01-01")))
    except (ValueError, OverflowError):
        raise Error(f"cannot read the date {quote(given)}; write 2026-03-31 or 2026-03-31T22:00") from None
