"""Choosing a workload's schedule from the tuning database."""

import contextlib
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilewright.backends.registry import space_for
from tilewright.database.records import Record, goal_columns, key_columns, read_knobs, to_json
from tilewright.database.store import KEY_OF, Store
from tilewright.ir.contracting import Contracting
from tilewright.ir.custom import Custom
from tilewright.ir.errors import Error, ScheduleError
from tilewright.ir.routines import Gemm
from tilewright.ir.sizes import greatest
from tilewright.ir.units import gflops, show_seconds
from tilewright.ir.workload import Workload
from tilewright.schedules.goal import Goal
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.space import Space

from .description import HITS
from .nearness import Gap, adapt, gap_between, has_near_workloads, parsed, spec_prefix
from .neighbours import Loan, borrow

_NEAREST = "; the nearest record is "
"""In a reason, this stands between why there is no exact winner and how the nearest record differs."""


@dataclass(frozen=True)
class Choice:
    key: Key
    schedule: Knobs
    origin: str
    """`tuned` for the exact winner, `borrowed` for a near record's, `predicted`, `default`, or `given` by the user."""
    database: Path
    record: Record | None = None
    reason: str = ""
    """Why there is no exact winner, and how the nearest record differs."""
    adaptation: str = ""
    """How the schedule differs from the record's, if it does."""

    @property
    def is_miss(self) -> bool:
        return self.origin not in HITS

    @property
    def calls_library(self) -> bool:
        return self.schedule.calls_library

    @property
    def explanation(self) -> str:
        record = self.record
        if self.origin == "given":
            return "given by the caller, so neither verified nor timed"
        if record is None:
            return f"miss, so the default schedule: {self.reason}"
        adapted = f", {self.adaptation}" if self.adaptation else ""
        if self.origin == "predicted":
            return f"miss, so predicted by the cost model and never measured{adapted}: {self.reason}"
        if self.is_miss:
            return f"miss, so borrowed from {record['workload']} ({record['cache']} cache){adapted}: {self.reason}"
        if record.get("threads", self.key.setting.threads) != self.key.setting.threads:
            return f"hit, tuned for {record['threads']} threads in {self.database} on {record['created'][:10]}{adapted}"
        if record["model"]:
            return f"hit, chosen by timing this whole model, in {self.database} on {record['created'][:10]}"
        seconds = record["seconds"]
        if self.key.workload.symbols:
            return f"hit, tuned in {self.database} on {record['created'][:10]}, {show_seconds(seconds)} on average"
        speed = f", {show_seconds(seconds)} ({gflops(self.key.workload.flops, seconds):.1f} GFLOP/s)" if seconds else ""
        return f"hit, tuned in {self.database} on {record['created'][:10]}{speed}"

    @property
    def tune_command(self) -> str:
        workload, database = shlex.quote(str(self.key.workload)), shlex.quote(str(self.database))
        workload = "FILE.py:NAME --shape ..." if isinstance(self.key.workload, Custom) else workload
        return f"tilewright tune {workload} {self.key.setting.flags} --db {database}"


def look_up(store: Store, key: Key, model: str = "") -> Choice:
    """The schedule for a key. `model` is the digest of the graph that the workload is a step of, if any."""
    choice = _Search(store, key).choose()
    if choice.origin == "default" and isinstance(key.workload, Gemm) and (matmul := key.workload.as_matmul):
        return _borrowed_across_families(choice, _Search(store, Key(matmul, key.setting)).choose())
    is_poor = choice.origin == "default" or (choice.origin == "borrowed" and choice.adaptation)
    if is_poor and (loan := borrow(store, key)) and loan.differences:
        choice = _with_loan(choice, loan)
    if _forgoes_a_faster_algorithm(choice):
        choice = replace(choice, schedule=space_for(key).default, adaptation="but `fast` makes the default faster")
    if not model:
        return choice
    choice = _override(store, choice, model) or choice
    workload = key.workload
    if choice.is_miss and isinstance(workload, Contracting) and workload.weight_format:
        # A model's passes choose the format. Its kernel is as well served by a winner that packs its own weights.
        own_packing = look_up(store, Key(workload.unformatted, key.setting), model)
        return choice if own_packing.is_miss else own_packing
    return choice


def across_threads(store: Store, miss: Choice, threads: int, model: str) -> Choice:
    """The winner for another number of threads, if there is one. It is cut down if it uses more than the miss may."""
    setting = miss.key.setting
    found = look_up(store, Key(miss.key.workload, replace(setting, threads=threads)), model)
    key = Key(found.key.workload, setting)
    if found.is_miss:
        return miss
    if found.schedule.threads <= setting.threads:
        return replace(found, key=key)
    if key.workload.symbols:
        return miss
    schedule = space_for(key).nearest(found.schedule)
    return replace(found, key=key, schedule=schedule, adaptation=_adaptation(found.schedule, schedule, space_for(key)))


def _borrowed_across_families(default: Choice, other: Choice) -> Choice:
    """The winner of the same product under another operator's name, if it has one."""
    if other.is_miss:
        return default
    schedule = space_for(default.key).nearest(other.schedule)
    return replace(default, schedule=schedule, origin="borrowed", record=other.record)


def _forgoes_a_faster_algorithm(choice: Choice) -> bool:
    """Whether a schedule was borrowed from a search without `fast`, although the default makes use of `fast`."""
    wanted: Any = choice.key.workload  # Only some kinds of workload have the option.
    if not (choice.is_miss and choice.record and getattr(wanted, "fast", False)):
        return False
    if getattr(parsed(choice.record["workload"]), "fast", True):
        return False
    space, exact = space_for(choice.key), space_for(Key(replace(wanted, fast=False), choice.key.setting))
    return not space.understands(exact.default) or space.nearest(exact.default) != space.default


def _with_loan(miss: Choice, loan: Loan) -> Choice:
    record, adaptation = loan.record, _adaptation(loan.stored, loan.schedule, space_for(miss.key))
    absence = miss.reason.partition(_NEAREST)[0]
    reason = _naming_nearest(absence, record, loan.differences)
    return Choice(miss.key, loan.schedule, "borrowed", miss.database, record, reason, adaptation)


def _naming_nearest(absence: str, record: Record, differences: Iterable[str]) -> str:
    return f"{absence}{_NEAREST}{record['workload']} ({'; '.join(differences)})"


def _adaptation(stored: Knobs, schedule: Knobs, space: Space) -> str:
    ours = schedule.knobs()
    changed = [name for name, value in stored.knobs().items() if ours.get(name) != value]
    if not changed:
        return ""
    if schedule == space.default:
        return "but adapting it gives the default schedule"
    return f"with other values of {', '.join(changed)}"


def _override(store: Store, choice: Choice, model: str) -> Choice | None:
    """What timing this whole model chose, unless the workload has had a new winner since."""
    key = choice.key
    since = choice.record["created"] if choice.record and not choice.is_miss else ""
    rows = store.select(
        f"""SELECT * FROM overrides WHERE key = {KEY_OF} AND model = :model AND created > :since
            AND objective = :objective AND max_workspace IS :max_workspace ORDER BY created DESC, id LIMIT 1""",
        key_columns(key) | goal_columns(key) | {"model": model, "since": since},
    )
    with contextlib.suppress(ScheduleError):
        for row in rows:
            if (schedule := space_for(key).read(read_knobs(row["schedule"]))) != choice.schedule:
                return Choice(key, schedule, "tuned", store.path, row)
    return None


@dataclass(frozen=True)
class _Offer:
    """A stored winner or prediction of a workload that is the wanted one, or near it."""

    record: Record
    workload: Workload
    gap: Gap

    @property
    def is_measured(self) -> bool:
        return self.record["ratio"] is not None

    @property
    def goal(self) -> Goal:
        return Goal(self.record["objective"], self.record["max_workspace"])

    @property
    def cap(self) -> int:
        """The workspace that its search was held to, if it had a limit."""
        return self.record["workspace_bytes" if self.goal.objective == "memory" else "max_workspace"] or 0


class _Search:
    """One key's look-up. It tries, in this order:

    1. the exact winner;
    2. a winner whose schedule suits as it is: for another goal, cache mode, epilogue or allowance;
    3. a prediction, likewise;
    4. a winner for another layout or other weights, of which only a part carries over;
    5. the default.
    """

    def __init__(self, store: Store, key: Key) -> None:
        self._path, self._key, self._space = store.path, key, space_for(key)
        self._offers = sorted(_offers(store, key.workload), key=self._rank)

    def choose(self) -> Choice:
        key, path = self._key, self._path
        reason, under_tighter_caps = self._why_missing(), []
        for offer in filter(self._is_for_this_machine, self._offers):
            is_exact = not self._differences(offer)
            try:
                stored, schedule = self._schedules(offer)
            except Error as error:
                reason = f"its stored winner cannot be used: {error}" if is_exact else reason
                continue
            if is_exact and offer.is_measured:
                return Choice(key, schedule, "tuned", path, offer.record)
            origin = "borrowed" if offer.is_measured else "predicted"
            choice = Choice(
                key, schedule, origin, path, offer.record, reason, _adaptation(stored, schedule, self._space)
            )
            if offer.gap.aspects:
                choice = replace(choice, reason=self._with_nearest(reason, offer))
            if key.setting.goal.may_borrow_from(offer.goal):
                if offer.is_measured and offer.gap.keeps_the_loops:
                    return choice
                break
            if offer.is_measured and offer.gap.keeps_the_loops:
                under_tighter_caps.append((choice, offer.cap))
        else:
            if self._offers and all(offer.gap.aspects for offer in self._offers):
                reason = self._with_nearest(reason, self._offers[0])
            choice = Choice(key, self._space.default, "default", path, None, reason)
        # A winner under a tighter cap has raced against schedules like this choice only if that fits the cap too.
        needed = greatest(self._space.plan(choice.schedule).workspace_bytes)
        return next((winner for winner, cap in under_tighter_caps if needed <= cap), choice)

    def _rank(self, offer: _Offer) -> tuple[object, ...]:
        setting, record = self._key.setting, offer.record
        kind = (not offer.gap.keeps_the_loops, not offer.is_measured)
        nearness = (offer.gap.aspects, record["cache"] != setting.cache, offer.goal != setting.goal)
        # Among one key's rivals, this is the order of the `winners` view.
        merit = (record["workload"], -record["anchor_version"], record["ratio"] or 0, record["id"])
        return (*kind, *nearness, *merit)

    def _is_for_this_machine(self, offer: _Offer) -> bool:
        setting = self._key.setting
        return (offer.record["target"], offer.record["threads"]) == (setting.target.name, setting.threads)

    def _schedules(self, offer: _Offer) -> tuple[Knobs, Knobs]:
        """The offer's own schedule, and the one that it gives this key. Raises an `Error` if it gives none."""
        knobs = read_knobs(offer.record["schedule"])
        if offer.gap.keeps_the_loops:
            try:
                return (schedule := self._space.read(knobs)), schedule
            except ScheduleError:
                # What was cut down to fit a cap is no longer like the winner, and may be slower than the default.
                if not offer.gap.aspects or self._space.max_workspace is not None:
                    raise
        if self._key.workload.symbols:
            raise ScheduleError("the schedule of a range only carries over whole")
        source = space_for(Key(offer.workload, replace(self._key.setting, goal=offer.goal)))
        stored = source.read(knobs)
        return stored, adapt(stored, source, self._space, self._key.workload, offer.gap)

    def _differences(self, offer: _Offer) -> list[str]:
        setting, record = self._key.setting, offer.record
        pairs = {
            "target": (setting.target.name, record["target"]),
            "threads": (setting.threads, record["threads"]),
            "cache": (setting.cache, record["cache"]),
            "goal": (setting.goal, offer.goal),
        }
        of_setting = [
            f"{name}: {ours} here, {theirs} there" for name, (ours, theirs) in pairs.items() if ours != theirs
        ]
        return [*offer.gap.words, *of_setting]

    def _with_nearest(self, reason: str, offer: _Offer) -> str:
        return _naming_nearest(reason, offer.record, self._differences(offer))

    def _why_missing(self) -> str:
        if not self._path.exists():
            return f"there is no database at {self._path}"
        own = [offer for offer in self._offers if not offer.gap.aspects]
        settings = dict.fromkeys(self._setting_of(offer) for offer in own if offer.is_measured)
        if settings:
            return f"{self._path} has it only for {'; '.join(list(settings)[:4])}"
        return f"{self._path} has only a prediction for it" if own else f"it is not in {self._path}"

    def _setting_of(self, offer: _Offer) -> str:
        machine = "{target} with threads={threads}, cache={cache}".format_map(offer.record)
        return machine if offer.goal == self._key.setting.goal else f"{machine}, for {offer.goal}"


def _offers(store: Store, wanted: Workload) -> list[_Offer]:
    """The near workloads lie side by side in the index of the keys, so the size of the database does not matter."""
    near = {str(wanted): (wanted, Gap())}
    if has_near_workloads(wanted):
        # The semicolon is the character after the colon.
        sql = """SELECT DISTINCT workload FROM keys
            WHERE workload = :sizes OR workload BETWEEN :sizes || ':' AND :sizes || ';'"""
        for row in store.select(sql, {"sizes": spec_prefix(wanted)}):
            if (stored := parsed(row["workload"])) and (gap := gap_between(stored, wanted)) and gap.aspects:
                near[row["workload"]] = stored, gap
    rows = store.select(
        "SELECT * FROM keys CROSS JOIN contenders USING (key) WHERE workload IN (SELECT value FROM json_each(?))",
        [to_json(list(near))],
    )
    return [_Offer(row, *near[row["workload"]]) for row in rows]
