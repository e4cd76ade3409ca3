"""Studies of the search strategies: `python -m tilewright.experiments.studies --help`. Each one resumes."""

import json
import math
import statistics
from pathlib import Path
from typing import Annotated

import typer

from tilewright.backends.registry import backend_for
from tilewright.compiler.tasks import read_sources
from tilewright.costmodel.archive import Archive
from tilewright.costmodel.model import on_one_thread
from tilewright.costmodel.prior import NO_PRIOR
from tilewright.database.store import Store
from tilewright.ir.files import write_file
from tilewright.measure.runner import Runner
from tilewright.schedules.key import Key, Setting
from tilewright.tuner.experience import Experience
from tilewright.tuner.standing import Standing
from tilewright.tuner.strategy import Strategy
from tilewright.tuner.task import Task

from . import live_study
from . import replay as replaying
from .curves import COLOURS, GOAL, Step, curves_plot, describe_curves, mean_curve, reaching_the_goal
from .style import save

app = typer.Typer(add_completion=False, rich_markup_mode=None, no_args_is_help=True)
Sources = Annotated[list[str], typer.Argument(metavar="SOURCE...")]
_PARTS = {
    "default": "the default",
    "pick": "no trials",
    "short": f"{live_study.SHORT_TRIALS} trials and a race",
    "top-1": "the prior's first among all trials",
    "top-5": "the best of its first five",
}


@app.command()
def live(folder: Path, sources: Sources, threads: int = 1) -> None:
    """Run every strategy on each workload, and re-time what they found."""
    path, keys = folder / "live.json", _keys(sources, threads)
    found = json.loads(path.read_text()) if path.exists() else {}
    for key in keys:
        if (name := f"{key.workload} on {key.setting}") not in found:
            found[name] = live_study.study(key, folder)
            write_file(path, json.dumps(found, indent=1).encode())
        curves = {strategy: [Step(**x) for x in steps] for strategy, steps in found[name]["curves"].items()}
        needs = {strategy: step.trials if (step := reaching_the_goal(x)) else "more" for strategy, x in curves.items()}
        print(
            name, *(f"{part} {found[name][part]:.3f}" for part in _PARTS), f"trials to {GOAL:.0%}: {needs}", flush=True
        )
    results = [found[f"{key.workload} on {key.setting}"] for key in keys]
    for part, label in _PARTS.items():
        shares = [result[part] for result in results]
        print(f"{label}: {statistics.geometric_mean(shares):.3f}, and at worst {min(shares):.3f}")
    curves = {name: mean_curve([[Step(**x) for x in each["curves"][name]] for each in results]) for name in COLOURS}
    print(describe_curves(curves))
    title = f"Geometric means over {len(keys)} shapes on {keys[0].setting}"
    save(curves_plot(curves, title, ("trials", "seconds")), folder / "live.png")


@app.command()
def record(db: Path, sources: Sources, trials: int = 2000, threads: int = 1) -> None:
    """Measure the default and a random sample of each workload's space."""
    with Store.for_writing(db) as store, Runner() as runner:
        for key in _keys(sources, threads):
            task = Task(Standing(key, 1), store, runner, Experience(store, NO_PRIOR), Strategy("random"), 0)
            task.begin()
            task.explore(trials, math.inf)


@app.command()
def replay(db: Path, plot: Path, seeds: int = 10, trials: int = 96) -> None:
    """Replay every strategy over each recorded space."""
    with Store.for_reading(db) as store:
        recordings = [(x.key, times) for x in Archive(store).shelves() if (times := x.take(store, x.stored))]
    with on_one_thread():
        curves = {
            name: mean_curve([replaying.replay(*x, name, seed, trials) for x in recordings for seed in range(seeds)])
            for name in COLOURS
        }
    print(describe_curves(curves))
    save(curves_plot(curves, f"Replayed: {len(recordings)} recorded spaces, {seeds} seeds each", ("trials",)), plot)


def _keys(sources: list[str], threads: int) -> list[Key]:
    setting = Setting.resolve(threads=threads)
    return [Key(backend_for(setting.target).accept(workload), setting) for workload in read_sources(sources).counts]


if __name__ == "__main__":
    app()
