"""A database's winners, grouped by their settings, and timed beside their peers and this machine's roofs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tilewright.backends.registry import runs_here, show_schedule
from tilewright.blas.races import Race, stored_races
from tilewright.compiler.lookup import look_up
from tilewright.database import queries
from tilewright.database.records import Record, key_values, read_knobs
from tilewright.database.store import Store
from tilewright.database.uses import Use
from tilewright.ir.custom import Custom
from tilewright.ir.errors import Error, ScheduleError
from tilewright.ir.spec import parse_spec
from tilewright.ir.units import gflops
from tilewright.ir.workload import Workload
from tilewright.measure.runner import check_memory
from tilewright.schedules.goal import Goal
from tilewright.schedules.key import Key, Setting
from tilewright.targets.host import host_target
from tilewright.targets.limits import usable_cores
from tilewright.targets.lookup import resolve_target
from tilewright.targets.target import CpuTarget

from .bench import Comparison, compare
from .roofline import Point, Roof, Roofs, measure_roofs

MAX_TIMED = 40
"""The heaviest workloads of each section are timed and drawn. Its table lists them all."""
ROUNDS = 9


@dataclass
class Entry:
    winner: Record
    count: int
    name: str
    workload: Workload | None
    """None if a later version stored it, with a spec that this one cannot read."""
    with_source: Workload | None = None
    """The same workload as the user's sources give it. A user's own kernel can only be run from there."""
    comparison: Comparison | None = None
    races: list[Race] = field(default_factory=list)
    """Against the libraries of recorded programs."""
    roof: Roof | None = None

    @property
    def over_library(self) -> float | None:
        ratios = [race.record["ratio"] for race in self.races if race.record["ratio"]]
        return len(ratios) / sum(ratios) if ratios else None

    @property
    def is_served(self) -> bool:
        return all(race.is_won for race in self.races)

    def point(self, label: str = "") -> Point | None:
        if timed := self.comparison:
            return Point(label, timed.key.workload, timed.gflops(timed.seconds), timed.gflops(timed.default_seconds))
        return (
            Point(label, self.workload, self.gflops, self.gflops / self.gain) if self.workload and self.gflops else None
        )

    @property
    def seconds(self) -> float:
        return float(self.winner["seconds"] or 0)

    @property
    def gain(self) -> float:
        return queries.gain(self.winner) or 1.0

    @property
    def gflops(self) -> float:
        """It is 0 for a range of sizes, whose time is an average."""
        if not self.workload or self.workload.symbols or not self.seconds:
            return 0.0
        return gflops(self.workload.flops, self.seconds)

    @property
    def schedule(self) -> str:
        try:
            return show_schedule(read_knobs(self.winner["schedule"]))
        except ScheduleError:
            return str(self.winner["schedule"])


@dataclass
class Section:
    """The workloads of one target, thread count, cache mode and goal, heaviest first."""

    target: str
    threads: int
    cache: str
    goal: Goal
    entries: list[Entry] = field(default_factory=list)
    roofs: Roofs | None = None
    not_timed: str = ""
    """Why there is no comparison with peers."""

    @property
    def title(self) -> str:
        goal = f", for {self.goal}" if self.goal.flags else ""
        return f"{self.target}, {self.threads} thread{'s' * (self.threads > 1)}, {self.cache} cache{goal}"

    @property
    def seconds(self) -> float:
        return sum(entry.count * entry.seconds for entry in self.entries)

    @property
    def default_seconds(self) -> float:
        return sum(entry.count * entry.seconds * entry.gain for entry in self.entries)

    @property
    def comparisons(self) -> list[Comparison]:
        return [entry.comparison for entry in self.entries if entry.comparison]


def sections_of(store: Store, where: queries.Filter, at_hand: Mapping[str, Workload]) -> list[Section]:
    sections: dict[tuple[str, int, str, Goal], Section] = {}
    uses, kernel_flops = queries.uses(store, where), store.kernel_flops()
    for winner in queries.winners(store, where):
        setting = (
            winner["target"],
            winner["threads"],
            winner["cache"],
            Goal(winner["objective"], winner["max_workspace"]),
        )
        use = uses.get(key_values(winner), Use())
        with_source = at_hand.get(winner["workload"])
        workload = _stored_workload(winner["workload"], kernel_flops, with_source)
        sections.setdefault(setting, Section(*setting)).entries.append(
            Entry(winner, use.count, use.name, workload, with_source)
        )
    for section in sections.values():
        section.entries.sort(key=lambda entry: -entry.count * entry.seconds)
        races = _races(store, section)
        for entry in section.entries:
            entry.races = races[entry.winner["key"]]
    return sorted(sections.values(), key=lambda each: (each.target, each.threads, each.cache, each.goal.flags))


def _races(store: Store, section: Section) -> dict[int, list[Race]]:
    by_key = defaultdict(list)
    with suppress(Error):  # The target may be that of a plug-in that is not installed.
        target = resolve_target(section.target)
        if isinstance(target, CpuTarget):
            for race in stored_races(store, target):
                by_key[race.record["key"]].append(race)
    return by_key


def _stored_workload(spec: str, kernel_flops: Mapping[str, int], with_source: Workload | None) -> Workload | None:
    try:
        workload = parse_spec(spec)
    except Error:
        return None
    if isinstance(workload, Custom):
        return replace(workload, stored_flops=kernel_flops.get(spec) or (with_source.flops if with_source else 0))
    return workload


def _as_tuned(entry: Entry, key: Key) -> Comparison | None:
    """For a kernel that cannot be run, the times of the race that its winner won."""
    if not entry.gflops:
        return None
    note = "its times are from tuning, since a database does not hold its source; give FILE.py:NAME to time it again"
    return Comparison(key, "tuned", entry.seconds, entry.seconds * entry.gain, {}, None, None, {}, notes=[note])


def time_against_peers(store: Store, section: Section, say: Callable[[str], None]) -> None:
    """It does so if this machine can stand in for the one that the section was tuned on."""
    try:
        setting = Setting.resolve(section.target, section.threads, section.cache, **vars(section.goal))
        if not runs_here(setting.target) or getattr(setting.target, "cpu", "generic") not in (
            "generic",
            host_target().cpu,
        ):
            raise Error(f"the report was made on {host_target()}")
        if setting.threads > usable_cores():
            raise Error(f"the report was made with {usable_cores()} cores")
        keyed = [(x, Key(x.workload, setting)) for x in section.entries if x.workload and not x.workload.symbols][
            :MAX_TIMED
        ]
        timed = []
        for entry, key in keyed:
            if isinstance(key.workload, Custom) and not entry.with_source:
                entry.comparison = _as_tuned(entry, key)
            else:
                check_memory(key)
                timed.append((entry, key, look_up(store, Key(entry.with_source or key.workload, setting))))
        if timed:
            say(f"timing {len(timed)} workloads against their peers on {setting}")
        comparisons = compare([choice for _, _, choice in timed], ROUNDS)
        for (entry, key, _), comparison in zip(timed, comparisons, strict=True):
            entry.comparison = replace(comparison, key=key)
            for warning in comparison.warnings:
                say(warning)
    except Error as error:
        section.not_timed = str(error)
        return
    section.roofs = roofs = measure_roofs(setting)
    for entry in section.entries:
        if roofs and (point := entry.point()):
            entry.roof = roofs.above(point, is_cold=section.cache == "cold")
