"""The report: what a database's tuning bought, as text or as one offline page."""

import base64
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from importlib import resources
from typing import Any

import jinja2
from matplotlib.figure import Figure

from tilewright.compiler.staleness import is_stale
from tilewright.costmodel.importance import knob_importance
from tilewright.database import changes, queries
from tilewright.database.store import Store
from tilewright.ir.units import show_seconds
from tilewright.ir.workload import Workload

from . import answers
from .bench import Comparison, mean_speedup, name_of_peers
from .gain_curve import GainCurve, gain_curve, gain_plot
from .model_report import assess, model_plot
from .plan_report import TunedModel, front_plot, tuned_models
from .roofline import roofline_plot
from .search_plots import convergence_plot, knobs_plot
from .sections import MAX_TIMED, Section, sections_of, time_against_peers
from .speed_plot import speed_plot
from .style import label_of, render

MAX_CURVES, MAX_CURVE_TRIALS = 12, 5000
LAST_NIGHT = timedelta(hours=18)
"""By default, changes are those within this time before the latest winner. A nightly job's last run is older."""


@dataclass(frozen=True)
class Report:
    store: Store
    where: queries.Filter
    models: list[TunedModel]
    sections: list[tuple[Section, GainCurve | None]]
    changed: answers.Answer

    def lines(self) -> Iterator[str]:
        parts = [(model.title, answers.for_model(model)) for model in self.models]
        parts += [(section.title, answers.for_section(section, curve)) for section, curve in self.sections]
        if not parts:
            yield (
                "Nothing has been tuned yet."
                if self.where == queries.Filter()
                else "No winner is among those asked for."
            )
            return
        for title, own in [*parts, (self.store.path.name, [self.changed])]:
            yield title
            for answer in own:
                yield f"  {answer.question}"
                yield from (f"    {line}" for line in answer.lines)
            yield ""

    def page(self) -> str:
        store, where = self.store, self.where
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
            models=[(x, answers.for_model(x), x.plans and _embedded(front_plot(x))) for x in self.models],
            sections=[
                (
                    each,
                    answers.for_section(each, curve),
                    {x: _embedded(y) for x, y in _plots(store, each, curve).items()},
                )
                for each, curve in self.sections
            ],
            changed=self.changed,
            accuracy=accuracy,
            model_plot=accuracy.rankings and _embedded(model_plot(accuracy)),
            statuses=queries.statuses(store, where),
            failures=queries.failures(store, where),
            machines=[_description(text) for text in queries.machines(store).values()],
        )


def gather_report(
    store: Store,
    where: queries.Filter,
    bench: bool,
    say: Callable[[str], None],
    at_hand: Iterable[Workload] = (),
    compare_model: Callable[[TunedModel], Comparison | None] = lambda _: None,
    since: str | None = None,
) -> Report:
    """`at_hand` holds the workloads of the user's sources. A user's own kernel can only be run if it is among them."""
    sections = sections_of(store, where, {str(workload): workload for workload in at_hand})
    moment = since or _last_night(sections)
    changed = changes.changes(changes.results(store, where, moment), changes.results(store, where))
    for section in sections:
        if bench:
            time_against_peers(store, section, say)
        else:
            section.not_timed = "the report was made with --no-bench"
    models = tuned_models(store, where)
    if bench:
        for model in models:
            model.comparison = compare_model(model)
    curves = [(section, gain_curve(store, section)) for section in sections]
    return Report(store, where, models, curves, answers.for_changes(changed, moment))


def _last_night(sections: list[Section]) -> str:
    stored = [datetime.fromisoformat(entry.winner["created"]) for each in sections for entry in each.entries]
    return f"{max(stored, default=datetime.now()).astimezone() - LAST_NIGHT:%Y-%m-%d %H:%M}"


def _plots(store: Store, section: Section, gains: GainCurve | None) -> dict[str, Figure]:
    plots, importances = {}, []
    curves: dict[str, tuple[list[float], float]] = {}
    for number, entry in enumerate(section.entries[:MAX_TIMED], 1):
        cap = entry.winner["workspace_bytes" if section.goal.objective == "memory" else "max_workspace"]
        trials = store.select(
            f"""SELECT schedule, ratio FROM trials WHERE key = ? AND coalesce(workspace_bytes <= ?, 1)
                ORDER BY created, id LIMIT {MAX_CURVE_TRIALS}""",
            [entry.winner["key"], cap],
        )
        ratios = [trial["ratio"] for trial in trials if trial["ratio"]]
        if len(ratios) > 1 and len(curves) < MAX_CURVES:
            default = entry.winner["default_ratio"] or ratios[0]
            label = f"{number}. {label_of(entry.winner['workload'], 34)}"
            curves[label] = [default / (trial["ratio"] or math.nan) for trial in trials], entry.gain
        schedules = [_description(trial["schedule"]) for trial in trials if trial["ratio"]]
        if any((importance := knob_importance(schedules, ratios)).values()):
            importances.append(importance)
    if section.comparisons:
        plots["speed"] = speed_plot(section.comparisons)
    if points := [x for number, entry in enumerate(section.entries[:MAX_TIMED], 1) if (x := entry.point(str(number)))]:
        plots["roofline"] = roofline_plot(points, section.roofs)
    if gains:
        plots["gain"] = gain_plot(gains)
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
