"""Regenerating the shipped prior: `python -m tilewright.experiments.survey --help`."""

import math
import random
import time
from pathlib import Path
from typing import Annotated

import typer

from tilewright.costmodel.accuracy import MIN_TRIALS
from tilewright.costmodel.archive import Archive
from tilewright.costmodel.prior import FOLDER, Prior, Survey, shipped_prior
from tilewright.database import queries
from tilewright.database.records import read_knobs
from tilewright.database.store import Store
from tilewright.ir.errors import Error
from tilewright.measure.measurement import this_machine
from tilewright.measure.runner import Runner
from tilewright.schedules.key import Key, Setting
from tilewright.targets.host import host_target
from tilewright.targets.target import CpuTarget
from tilewright.tuner.experience import Experience
from tilewright.tuner.standing import Standing
from tilewright.tuner.task import Task

from .spread import KINDS, spread

GUIDED, TOTAL = 22, 30
"""Guided trials teach the order among good schedules. The random ones after them teach what to avoid."""
RETIMED = 20
"""Where other tenants of the machine disturb single trials, so many are timed again side by side."""

app = typer.Typer(add_completion=False, rich_markup_mode=None, no_args_is_help=True)


@app.command()
def measure(
    db: Path,
    minutes: float = 20,
    seed: int = 0,
    threads: Annotated[list[int] | None, typer.Option(help="Each workload draws one. [default: 1]")] = None,
    target: Annotated[list[str] | None, typer.Option(help="Likewise. [default: host]")] = None,
    kind: Annotated[list[str] | None, typer.Option(help=f"Likewise. [default: {', '.join(KINDS)}]")] = None,
) -> None:
    """Try schedules on random workloads, into a database. The same command goes on where it stopped."""
    rng, deadline = random.Random(seed), time.monotonic() + 60 * minutes
    with Store.for_writing(db) as store, Runner() as runner:
        store.add_machine(this_machine())
        experience = Experience(store, shipped_prior())
        for workload in spread(seed, kind or ()):
            if time.monotonic() > deadline:
                break
            cache = (
                "cold"
                if rng.random() < 0.15 and any(x.constant for x in workload.inputs) and workload.weights
                else "hot"
            )
            key = Key(workload, Setting.resolve(rng.choice(target or ["host"]), rng.choice(threads or [1]), cache))
            task = Task(Standing(key, 1), store, runner, experience, "guided", seed)
            if task.history.trials >= TOTAL:
                continue
            for task.strategy, trials in (("guided", GUIDED), ("random", TOTAL)):
                task.explore(trials, math.inf)
            if workload.nbytes > key.setting.target.caches.l2 or key.setting.cache == "cold" or key.setting.threads > 1:
                task.retime(RETIMED)
            print(f"{workload} on {key.setting}", flush=True)


@app.command()
def fit(databases: Annotated[list[Path] | None, typer.Argument()] = None, folder: Path = FOLDER) -> None:
    """Fit the prior again. Databases measured on this machine replace what it has from this processor."""
    surveys = list(Prior.load(folder).surveys) if folder.exists() else []
    new = [survey for path in databases or () for survey in _surveys(path)]
    surveys = [old.legal() for old in surveys if old.processor not in {each.processor for each in new}] + new
    surveys = [survey for survey in surveys if len(survey.trials) >= MIN_TRIALS]
    Prior.fit(surveys).save(folder)
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"{sum(len(each.trials) for each in surveys):,} trials of {len(surveys)} keys, in {size:,} bytes")


def _surveys(path: Path) -> list[Survey]:
    with Store.for_reading(path) as store:
        shelves = list(Archive(store).shelves())
        hosts = {read_knobs(text).get("target") for text in queries.machines(store).values()}
        # A CPU's caches are read from the host, whereas a GPU's are a part of its target.
        if hosts - {host_target().name} and any(isinstance(x.key.setting.target, CpuTarget) for x in shelves):
            raise Error(f"{path} was measured on another processor, whose caches are not known here; fit it there")
        timed = [(shelf.key, shelf.take(store, shelf.stored)) for shelf in shelves]
    return [Survey.of(key, _processor(key), times) for key, times in timed if len(times) >= MIN_TRIALS]


def _processor(key: Key) -> str:
    return (host_target() if host_target().can_run(key.setting.target) else key.setting.target).name


if __name__ == "__main__":
    app()
