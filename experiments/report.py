"""The report: one offline page that says what a database's tuning bought."""

import base64
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

import jinja2
from matplotlib.figure import Figure

from tilewright.backends.registry import runs_here, show_schedule
from tilewright.compiler.lookup import look_up
from tilewright.compiler.staleness import is_stale
from tilewright.costmodel.importance import knob_importance
from tilewright.database import queries
from tilewright.database.records import Record, key_values, read_knobs
from tilewright.database.store import Store
from tilewright.database.uses import Use
from tilewright.ir.custom import Custom
from tilewright.ir.errors import Error, ScheduleError
from tilewright.ir.spec import parse_spec
from tilewright.ir.units import gflops, show_seconds
from tilewright.ir.workload import Workload
from tilewright.measure.runner import check_memory
from tilewright.schedules.goal import Goal
from tilewright.schedules.key import Key, Setting
from tilewright.targets.host import host_target
from tilewright.targets.limits import usable_cores

from .bench import Comparison, compare, mean_speedup, name_of_peers
from .model_report import assess, model_plot
from .roofline import Point, measure_roofs, roofline_plot
from .search_plots import convergence_plot, knobs_plot
from .speed_plot import speed_plot
from .style import label_of, render

MAX_TIMED, MAX_CURVES, MAX_CURVE_TRIALS = 40, 12, 5000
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
    plots: dict[str, str] = field(default_factory=dict)
    not_timed: str = ""
    """Why there is no comparison with BLAS."""

    @property
    def seconds(self) -> float:
        return sum(entry.count * entry.seconds for entry in self.entries)

    @property
    def default_seconds(self) -> float:
        return sum(entry.count * entry.seconds * entry.gain for entry in self.entries)

    @property
    def comparisons(self) -> list[Comparison]:
        return [entry.comparison for entry in self.entries if entry.comparison]


def render_report(
    store: Store, where: queries.Filter, bench: bool, say: Callable[[str], None], at_hand: Iterable[Workload] = ()
) -> str:
    """`at_hand` holds the workloads of the user's sources. A user's own kernel can only be run if it is among them."""
    sections = _sections(store, where, {str(workload): workload for workload in at_hand})
    for section in sections:
        setting = _time_against_blas(store, section, say) if bench else None
        section.not_timed = section.not_timed if bench else "the report was made with --no-bench"
        section.plots = {name: _embedded(figure) for name, figure in _plots(store, section, setting).items()}
    accuracy = assess(store, where)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(
        name_of_peers=name_of_peers,
        seconds=show_seconds,
        mean_speedup=mean_speedup,
        is_stale=is_stale,
        origin=queries.origin,
    )
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(
        database=store.path.name,
        sections=sections,
        accuracy=accuracy,
        model_plot=accuracy.rankings and _embedded(model_plot(accuracy)),
        statuses=queries.statuses(store, where),
        failures=queries.failures(store, where),
        machines=[_description(text) for text in queries.machines(store).values()],
    )


def _sections(store: Store, where: queries.Filter, at_hand: Mapping[str, Workload]) -> list[Section]:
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
    return sorted(sections.values(), key=lambda each: (each.target, each.threads, each.cache, each.goal.flags))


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


def _time_against_blas(store: Store, section: Section, say: Callable[[str], None]) -> Setting | None:
    """Gives the section's setting, if this machine can stand in for the one that it was tuned on."""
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
        return None
    return setting


def _plots(store: Store, section: Section, setting: Setting | None) -> dict[str, Figure]:
    plots, points, importances = {}, [], []
    curves: dict[str, tuple[list[float], float]] = {}
    for number, entry in enumerate(section.entries[:MAX_TIMED], 1):
        if timed := entry.comparison:
            points.append(
                Point(str(number), timed.key.workload, timed.gflops(timed.seconds), timed.gflops(timed.default_seconds))
            )
        elif entry.workload and entry.gflops:
            points.append(Point(str(number), entry.workload, entry.gflops, entry.gflops / entry.gain))
        cap = entry.winner["workspace_bytes" if section.goal.objective == "memory" else "max_workspace"]
        trials = store.select(
            f"""SELECT schedule, ratio FROM trials WHERE key = ? AND coalesce(workspace_bytes <= ?, 1)
                ORDER BY created, id LIMIT {MAX_CURVE_TRIALS}""",
            [entry.winner["key"], cap],
        )
        ratios = [trial["ratio"] for trial in trials if trial["ratio"]]
        if len(ratios) > 1 and len(curves) < MAX_CURVES:
            default = entry.winner["default_ratio"] or ratios[0]
            label = f"{number}. {label_of(entry.winner['workload'], 44)}"
            curves[label] = [default / (trial["ratio"] or math.nan) for trial in trials], entry.gain
        schedules = [_description(trial["schedule"]) for trial in trials if trial["ratio"]]
        if any((importance := knob_importance(schedules, ratios)).values()):
            importances.append(importance)
    if section.comparisons:
        plots["speed"] = speed_plot(section.comparisons)
    if points:
        plots["roofline"] = roofline_plot(points, measure_roofs(setting) if setting else None)
    if curves:
        plots["convergence"] = convergence_plot(curves)
    if importances:
        plots["knobs"] = knobs_plot(importances)
    return plots


def _description(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"description": text}


def _embedded(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode()
