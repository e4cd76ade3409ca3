"""Checks of speed: timing beside cuBLAS, and tuning."""

import statistics
from collections.abc import Mapping
from typing import Any

import tilewright as tw
from tilewright.backends.registry import backend_for, space_for
from tilewright.experiments.device_contest import CUBLAS, device_contest
from tilewright.experiments.intervals import median_speedup
from tilewright.ir.spec import parse_spec
from tilewright.ir.units import gflops, show_seconds
from tilewright.schedules.key import Key, Setting

from .report import Finding

ROUNDS = 21
_OURS = "ours"


def compare(target: str, spec: str, knobs: Mapping[str, Any] | None) -> Finding:
    """Verify a schedule, by default the default one, and time it in turns with cuBLAS."""
    key = Key(parse_spec(spec), Setting.resolve(target))
    space = space_for(key)
    schedule = space.read(knobs) if knobs else space.default
    artifact = backend_for(key.setting.target).compile(key.workload, schedule, key.setting.target)
    outcome = device_contest(key, {_OURS: artifact}, ROUNDS)

    def speed(name: str) -> str:
        seconds = statistics.median(outcome.samples[name])
        return f"{show_seconds(seconds)}, {gflops(key.workload.flops, seconds):,.0f} GFLOP/s"

    if CUBLAS not in outcome.samples:
        return Finding(f"{speed(_OURS)}; cuBLAS did not run; {schedule}")
    speedup = median_speedup(outcome.samples[CUBLAS], outcome.samples[_OURS])
    theirs = f"cuBLAS {outcome.versions[CUBLAS]}: {speed(CUBLAS)}"
    return Finding(f"**{speedup.value:.2f}x** ({speedup.interval}); ours: {speed(_OURS)}; {theirs}; {schedule}")


def tune(target: str, spec: str, db: str, seconds: float, most_trials: int | None) -> Finding:
    """Its value is the knobs of the fastest trial. So short a campaign may end before it has raced that one."""
    tw.tune(spec, target=target, db=db, time=seconds, trials=most_trials, quiet=True)
    trials = tw.Database(db).trials(spec, target=target).to_dict("records")
    timed = [trial for trial in trials if trial["status"] == "ok"]
    failed = [f"{x['status']}: {x['detail']}, with the schedule {x['schedule']}" for x in trials if x["status"] != "ok"]
    fastest = min(timed, key=lambda trial: trial["ratio"])["schedule"] if timed else None
    summary = f"{len(trials)} trials, of which {len(failed)} failed"
    return Finding(summary, "FAILED" if failed else "passed" if timed else "not run", "\n".join(failed), fastest)
