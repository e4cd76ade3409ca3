"""Measures campaigns: `seeds` for their rate and agreement, `soak` for their memory and time keeping."""

import argparse
import json
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from tilewright.ir.spec import parse_spec
from tilewright.measure.results import Failure, Timing
from tilewright.measure.runner import Runner
from tilewright.measure.verdict import relative_time
from tilewright.schedules.contraction.schedule import Schedule
from tilewright.schedules.key import Key, Setting

TUNE = [str(Path(sys.executable).with_name("tilewright")), "tune", "--quiet"]
SPEC = "matmul:128x768x768"


def seeds(folder: Path) -> None:
    """Five separate tunings of one shape, then their winners in one race."""
    winners = []
    for seed in range(5):
        db = folder / f"seed-{seed}.db"
        db.unlink(missing_ok=True)
        start = time.perf_counter()
        flags = [
            "--threads",
            "1",
            "--trials",
            "128",
            "--seed",
            str(seed),
            "--db",
            str(db),
            "--format",
            "json",
        ]
        (winner,) = json.loads(subprocess.check_output([*TUNE, SPEC, *flags]))
        winners.append(Schedule.from_knobs(winner["schedule"]))
        print(f"seed {seed}: {128 / (time.perf_counter() - start):.1f} trials a second; {winners[-1]}")
    key = Key(parse_spec(SPEC), Setting.resolve(threads=1))
    with Runner() as runner:
        artifacts = [each for each in runner.compile(key, winners) if not isinstance(each, Failure)]
        timings = [each for each in runner.race(key, artifacts, seconds=3) if isinstance(each, Timing)]
    times = [relative_time(timing.samples, timings[0].samples) for timing in timings]
    print(f"of {len(times)} winners, the slowest takes {max(times) / min(times) - 1:.1%} longer than the fastest")


def soak(folder: Path, minutes: int) -> None:
    """One campaign over 30 small layers of like cost, sampled every second and summarised in ten parts."""
    db = folder / "soak.db"
    db.unlink(missing_ok=True)
    specs = [f"matmul:{m}x{n}x{k}" for m in (48, 64, 80, 96, 112) for n in (256, 320, 384) for k in (256, 384)]
    start, trials = time.monotonic(), 0
    flags = ["--time", f"{minutes}m", "--db", str(db)]
    with subprocess.Popen([*TUNE, *specs, *flags], stdout=subprocess.DEVNULL) as campaign:
        for part in range(1, 11):
            samples = []
            while campaign.poll() is None and (part == 10 or time.monotonic() < start + 6 * minutes * part):
                samples.append(_resident_mib(campaign.pid))
                time.sleep(1)
            with closing(sqlite3.connect(db, timeout=60)) as connection:
                before, (trials,) = trials, connection.execute("SELECT count(*) FROM trials").fetchone()
            own, everything = (statistics.median(column) for column in zip(*samples, strict=True))
            rate = (trials - before) / (6 * minutes)
            print(f"part {part}: {rate:.1f} trials a second, {own:.0f} MiB, {everything:.0f} MiB with workers")
    print(f"{trials} trials; exit status {campaign.returncode} after {time.monotonic() - start:.0f} s")


def _resident_mib(leader: int) -> tuple[float, float]:
    listing = subprocess.check_output(["ps", "-e", "-o", "pid=,ppid=,rss="], text=True)
    rows = [tuple(map(int, line.split())) for line in listing.splitlines()]
    own = sum(rss for pid, _, rss in rows if pid == leader) / 1024
    return own, own + sum(rss for _, parent, rss in rows if parent == leader) / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["seeds", "soak"])
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    arguments = parser.parse_args()
    seeds(arguments.folder) if arguments.study == "seeds" else soak(arguments.folder, arguments.minutes)
