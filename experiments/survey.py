"""Regenerating the shipped prior: `python -m tilewright.experiments.survey --help`.

Compiling a schedule takes ten times as long as timing it, and only the timing needs a quiet machine. So they are two
commands, which share a folder. Either may be stopped at any moment, and the same command goes on.
"""

import pickle
import random
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import backend_for, space_for
from tilewright.costmodel.accuracy import MIN_TRIALS
from tilewright.costmodel.archive import Archive
from tilewright.costmodel.model import on_one_thread
from tilewright.costmodel.prior import FOLDER, Prior, Survey, shipped_prior
from tilewright.database import queries
from tilewright.database.records import read_knobs
from tilewright.database.store import Store
from tilewright.ir.errors import Error
from tilewright.ir.files import write_file
from tilewright.ir.workload import Workload
from tilewright.measure.jobs import compile_candidate
from tilewright.measure.results import Failure, Timing
from tilewright.measure.runner import Runner
from tilewright.schedules.key import Key, Setting
from tilewright.schedules.knobs import Knobs
from tilewright.targets.host import host_target
from tilewright.targets.target import CpuTarget
from tilewright.tuner.experience import Experience
from tilewright.tuner.guide import Guide

from .spread import KINDS, spread

GUIDED, NEIGHBOURS, RANDOM = 10, 4, 3
"""The guide's picks teach the order among good schedules, neighbours what one knob does, and the rest what to avoid."""
COLD_SHARE = 0.1
RACE_SECONDS = 0.4

app = typer.Typer(add_completion=False, rich_markup_mode=None, no_args_is_help=True)


@dataclass(frozen=True)
class Batch:
    """One key's compiled schedules, waiting to be timed."""

    key: Key
    artifacts: dict[Knobs, Artifact]


@app.command("compile")
def compile_batches(
    folder: Path,
    minutes: float = 20,
    seed: int = 0,
    threads: Annotated[list[int] | None, typer.Option(help="Each workload draws one. [default: 1]")] = None,
    target: Annotated[list[str] | None, typer.Option(help="Likewise. [default: host]")] = None,
    kind: Annotated[list[str] | None, typer.Option(help=f"Likewise. [default: {', '.join(KINDS)}]")] = None,
) -> None:
    """Choose schedules for random workloads, and compile them into a folder."""
    deadline = time.monotonic() + 60 * minutes
    folder.mkdir(parents=True, exist_ok=True)
    with Store.in_memory() as empty, on_one_thread():
        experience = Experience(empty, shipped_prior())
        for number, workload in enumerate(spread(seed, kind or ())):
            if time.monotonic() > deadline:
                break
            name = f"{seed}-{number:05}"
            if any(folder.glob(f"{name}.*")):
                continue
            rng = random.Random(name)
            key = _key(workload, rng.choice(target or ["host"]), rng.choice(threads or [1]), rng)
            artifacts = {each: compile_candidate(key, each) for each in _schedules(key, experience, rng)}
            write_file(folder / f"{name}.batch", pickle.dumps(Batch(key, artifacts)))
            print(f"{key.workload} on {key.setting}", flush=True)


@app.command()
def measure(folder: Path, minutes: float = 20) -> None:
    """Verify the kernels that `compile` left in a folder, and race each workload's side by side."""
    deadline = time.monotonic() + 60 * minutes
    with Runner() as runner:
        for path in sorted(folder.glob("*.batch")):
            if time.monotonic() > deadline:
                break
            batch: Batch = pickle.loads(path.read_bytes())
            outcomes = runner.race(batch.key, list(batch.artifacts.values()), RACE_SECONDS, afresh=False)
            by_schedule = dict(zip(batch.artifacts, outcomes, strict=True))
            for schedule, outcome in by_schedule.items():
                if isinstance(outcome, Failure):
                    print(
                        f"{outcome.status}: {batch.key.workload} on {batch.key.setting}, {schedule}: {outcome.detail}"
                    )
            if timings := {each: outcome for each, outcome in by_schedule.items() if isinstance(outcome, Timing)}:
                survey = Survey.of(batch.key, _processor(batch.key), _paired_times(timings))
                write_file(path.with_suffix(".json"), survey.line().encode())
            path.unlink()


@app.command()
def fit(sources: Annotated[list[Path] | None, typer.Argument()] = None, prior: Path = FOLDER) -> None:
    """Fit the prior again, with the measurements in these folders or databases added to those that it has."""
    old = Prior.load(prior).surveys if prior.exists() else []
    new = [survey for source in sources or () for survey in _surveys(source)]
    latest = {(survey.key, survey.processor): survey for survey in (*old, *new)}
    surveys = [survey for survey in map(Survey.legal, latest.values()) if len(survey.trials) >= MIN_TRIALS]
    if not surveys:
        raise Error("there are no measurements; run `compile` and then `measure` on a folder")
    with on_one_thread():
        Prior.fit(surveys).save(prior)
    size = sum(path.stat().st_size for path in prior.iterdir())
    print(f"{sum(len(each.trials) for each in surveys):,} trials of {len(surveys)} keys, in {size:,} bytes")


def _surveys(source: Path) -> list[Survey]:
    if source.is_dir():
        return [Survey.parse(path.read_text()) for path in sorted(source.glob("*.json"))]
    with Store.for_reading(source) as store:
        shelves = list(Archive(store).shelves())
        hosts = {read_knobs(text).get("target") for text in queries.machines(store).values()}
        # A CPU's caches are read from the host, whereas a GPU's are a part of its target.
        if hosts - {host_target().name} and any(isinstance(x.key.setting.target, CpuTarget) for x in shelves):
            raise Error(f"{source} was measured on another processor, whose caches are not known here; fit it there")
        timed = [(shelf.key, shelf.take(store, shelf.stored)) for shelf in shelves]
    return [Survey.of(key, _processor(key), times) for key, times in timed if len(times) >= MIN_TRIALS]


def _key(workload: Workload, target: str, threads: int, rng: random.Random) -> Key:
    """Code for an older processor still runs in this one's caches, so its features must be taken over those."""
    has_weights = workload.weights and any(operand.constant for operand in workload.inputs)
    setting = Setting.resolve(target, threads, "cold" if has_weights and rng.random() < COLD_SHARE else "hot")
    if isinstance(setting.target, CpuTarget):
        setting = replace(setting, target=replace(setting.target, caches=host_target().caches))
    return Key(backend_for(setting.target).accept(workload), setting)


def _schedules(key: Key, experience: Experience, rng: random.Random) -> list[Knobs]:
    space = space_for(key)
    # The first starting point of each kind of first knob, such as each instruction, whatever the prior thinks of it.
    firsts = {space.menu.chosen(each)[space.dimensions[0]]: each for each in reversed(list(space.starting_points()))}
    chosen = list(dict.fromkeys([space.default, *reversed(firsts.values())]))[:3]
    guide = Guide(key, space, experience.advise(key, space), rng)
    chosen += guide.suggest({}, lambda each: each not in chosen, GUIDED - len(chosen))
    neighbours = space.neighbours(space.default)
    chosen += rng.sample(neighbours, min(NEIGHBOURS, len(neighbours)))
    return list(dict.fromkeys([*chosen, *(space.sample(rng) for _ in range(RANDOM))]))


def _paired_times(timings: dict[Knobs, Timing]) -> dict[Knobs, float]:
    """Each schedule's median time over the rounds, after taking out how fast the machine was in each round."""
    logs = np.log([timing.samples for timing in timings.values()])
    drift = np.median(logs - np.median(logs, axis=1, keepdims=True), axis=0)
    return dict(zip(timings, np.exp(np.median(logs - drift, axis=1)).tolist(), strict=True))


def _processor(key: Key) -> str:
    return (host_target() if host_target().can_run(key.setting.target) else key.setting.target).name


if __name__ == "__main__":
    app()
