"""Records, tunes and serves the unchanged programs in programs/, and times each with and without us in turn.

Every step leaves its result in the folder, so a stopped run resumes. A served time is that of the whole `tilewright
run` command, with its start. The C programs need `cc` and the system's BLAS, which should be a fast one.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import threadpoolctl

from tilewright.experiments.intervals import geometric_mean, median_speedup

SOURCES = Path(__file__).with_name("programs")
PROGRAMS = ("classifier.py", "eigenvalues.py", "cavity.py", "cholesky.c")
TILEWRIGHT = [sys.executable, "-m", "tilewright"]
TOLERANCE = 1e-9


def command_for(name: str, folder: Path) -> list[str]:
    if name.endswith(".py"):
        return [sys.executable, str(SOURCES / name)]
    program = folder / Path(name).stem
    subprocess.run(["cc", "-O3", SOURCES / name, "-lblas", "-lm", "-o", program], check=True)
    return [str(program)]


def timed(command: list[str]) -> tuple[float, list[float]]:
    start = time.perf_counter()
    printed = subprocess.check_output(command)
    return time.perf_counter() - start, list(map(float, printed.split()))


def measure(name: str, folder: Path, tuning: str, rounds: int) -> tuple[dict, dict]:
    calls, db, stats, saved = (folder / f"{name}.{suffix}" for suffix in ("jsonl", "db", "stats.json", "json"))
    plain = command_for(name, folder)
    served = [*TILEWRIGHT, "run", "--db", str(db), "--", *plain]
    if not saved.exists():
        subprocess.run([*TILEWRIGHT, "record", "-o", calls, "--", *plain], check=True, stdout=subprocess.DEVNULL)
        db.unlink(missing_ok=True)  # A tuning that was stopped starts again, so that each gets the same time.
        subprocess.run([*TILEWRIGHT, "tune", calls, "--time", tuning, "--db", db], check=True)
        timed([*TILEWRIGHT, "run", "--db", str(db), "--stats", str(stats), "--", *plain])
        saved.write_text(json.dumps({"plain": [], "served": []}))
    times = json.loads(saved.read_text())
    for turn in range(len(times["plain"]), rounds):
        answers = {}
        for side, command in [("plain", plain), ("served", served)][:: -1 if turn % 2 else 1]:
            seconds, answers[side] = timed(command)
            times[side].append(seconds)
        np.testing.assert_allclose(answers["served"], answers["plain"], rtol=TOLERANCE, err_msg=name)
        saved.write_text(json.dumps(times))
    return times, json.loads(stats.read_text())


def overheads(folder: Path, db: Path) -> None:
    """The database has kernels for dgemm, so a call is passed on only after it has been decoded and looked up."""
    plain, run = command_for("passing.c", folder), [*TILEWRIGHT, "run", "--db", str(db)]
    commands = plain, [*run, "--", *plain], [*run, "--stats", str(folder / "passing.json"), "--", *plain]
    alone, passed, counted = np.min([[timed(each)[1][0] for each in commands] for _ in range(3)], axis=0)
    start = np.median([timed([*run, "--", "true"])[0] for _ in range(5)])
    print(f"passing a call on costs {passed - alone:.0f} ns, and {counted - alone:.0f} ns under --stats")
    print(f"`tilewright run` takes {start:.2f} s to start a program")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=PROGRAMS, help=f"some of {', '.join(PROGRAMS)}")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks/unchanged"))
    parser.add_argument("--time", default="2m", help="of tuning, for each program")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    # An old OpenBLAS takes a new processor for one with SSE only. NumPy's is recent, and names the right kernels.
    for library in threadpoolctl.ThreadpoolController().select(internal_api="openblas").info():
        os.environ["OPENBLAS_CORETYPE"] = library["architecture"]
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    results = {name: measure(name, folder, options.time, options.rounds) for name in options.programs}

    print("| Program | Alone | Served | Speed-up | Interval | Calls served |\n|---|---|---|---|---|---|")
    speedups = []
    for name, (times, counts) in results.items():
        speedups.append(speedup := median_speedup(times["plain"], times["served"]))
        alone, served = (f"{np.median(times[side]):.1f} s" for side in ("plain", "served"))
        share = f"{counts['served']:,} of {counts['served'] + counts['passed']:,}"
        print(f"| {name} | {alone} | {served} | {speedup.value:.2f}x | {speedup.interval} | {share} |")
    mean = geometric_mean(speedups)
    print(f"| Geometric mean | | | {mean.value:.2f}x | {mean.interval} | |")
    overheads(folder, folder / f"{options.programs[-1]}.db")


if __name__ == "__main__":
    main()
