"""Times every published row against its peers, and prints the tables of docs/performance.md.

It starts from the winners in winners.jsonl, and tunes only the rows that lack winners for this machine. A stopped run
resumes, and whatever was timed while the machine was busy is timed again.
"""

import argparse
import contextlib
import io
import json
import math
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.cli.main import app
from tilewright.experiments.bench import Comparison
from tilewright.experiments.intervals import Speedup, geometric_mean
from tilewright.experiments.speed_plot import speed_plot
from tilewright.experiments.style import save
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting

HERE = Path(__file__).parent
FOLDER = Path("out/benchmarks")
WINNERS, DB = HERE / "winners.jsonl", FOLDER / "tuning.db"
ATTEMPTS = 3
"""How often one run times a workload at most, if the machine is busy each time."""

Result = dict[str, Any]
"""One workload's row of `tilewright bench --format json`."""


@dataclass(frozen=True)
class Row:
    name: str
    source: str
    flags: str = ""
    trials: int = 0
    seconds: int = 0
    """The tuning budget is so many trials for each shape, or so many seconds in all. With neither, it is not tuned."""
    threads: tuple[int, ...] = (1, 2)
    rounds: int = 21

    @property
    def is_model(self) -> bool:
        return self.source.endswith(".onnx")

    def budget(self, scale: float) -> list[str]:
        trials, seconds = math.ceil(scale * self.trials), math.ceil(scale * self.seconds)
        return ["--trials", str(trials)] if trials else ["--time", f"{seconds}s"] if seconds else []


def model_file(name: str) -> str:
    return str(FOLDER / f"{name}.onnx")


README_ROWS = [
    Row("paper", "suite:paper", trials=16),
    Row("products", str(HERE / "products.txt"), trials=24),
    Row("layers", str(HERE / "layers.txt"), trials=24),
    Row("skinny", "suite:skinny", trials=40),
    Row("minilm-128", model_file("minilm"), "--shape input_ids=1x128", seconds=20),
    Row("resnet50-model", model_file("resnet50"), seconds=40),
]
ROWS = [
    *README_ROWS,
    Row("odd", "suite:odd", trials=24),
    *(Row(x, f"suite:{x}", trials=16, threads=(1,)) for x in ("softmax", "depthwise", "layernorm", "attention")),
    Row("small", "suite:small", trials=64, threads=(1,)),
    Row("mobilenet-v2", model_file("mobilenet_v2"), seconds=20),
    Row("resnet50-fast", model_file("resnet50"), "--fast"),
    Row("4096-fast", "matmul:4096x4096x4096:fast", threads=(1,), rounds=6),
    Row("int8", str(HERE / "int8.txt"), trials=16),
]
GROUPS = {"readme": [row.name for row in README_ROWS], "quick": ["layers", "softmax", "minilm-128"]}


def tilewright(*arguments: object) -> str:
    """Run a command in this process, so that the libraries are imported only once. It gives what was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if status := app([*map(str, arguments), "--db", str(DB)], standalone_mode=False):
            sys.exit(status)
    return printed.getvalue()


def rows_of(*arguments: object) -> list[dict[str, Any]]:
    return json.loads(tilewright(*arguments, "--format", "json"))


def tune(row: Row, threads: int, scale: float, searches: bool) -> None:
    if not (budget := row.budget(scale)):
        return
    source = [row.source, *row.flags.split()]
    winners = rows_of("best", "--target", "host", "--threads", threads) if DB.exists() else []
    wanted = {task["workload"] for task in rows_of("tasks", *source)}
    missing = wanted - {winner["workload"] for winner in winners if not winner["stale"]}
    unfinished = FOLDER / f"{row.name}-{threads}.tuning"
    if missing or searches or unfinished.exists():
        unfinished.touch()
        tilewright("tune", *source, *budget, "--threads", threads, "--quiet")
        unfinished.unlink()


def measure(row: Row, threads: int, scale: float, searches: bool) -> list[Result]:
    def bench(*sources: str) -> list[Result]:
        return rows_of("bench", *sources, *row.flags.split(), "--threads", threads, "--rounds", row.rounds)

    if row.is_model and not Path(row.source).exists():
        subprocess.run([sys.executable, HERE / "networks.py", FOLDER, Path(row.source).stem], check=True)
    stored = FOLDER / f"{row.name}-{threads}.json"
    if not stored.exists():
        start = time.monotonic()
        tune(row, threads, scale, searches)
        tuned = time.monotonic()
        stored.write_text(json.dumps(bench(row.source)))
        print(
            f"{stored.stem}: {tuned - start:.0f} s to tune, {time.monotonic() - tuned:.0f} s to time", file=sys.stderr
        )
    results = {result["workload"]: result for result in json.loads(stored.read_text())}
    for _ in range(ATTEMPTS - 1):
        if disturbed := [workload for workload, result in results.items() if result["busy"]]:
            results |= {result["workload"]: result for result in bench(*disturbed)}
            stored.write_text(json.dumps(list(results.values())))
    if not row.is_model:
        save(speed_plot([comparison_of(result) for result in results.values()]), stored.with_suffix(".png"))
    return list(results.values())


def comparison_of(result: Result) -> Comparison:
    key = Key(parse_spec(result["workload"]), Setting.resolve(result["target"], result["threads"]))
    names = ("origin", "seconds", "default_seconds", "peers", "speedup", "speedup_interval", "peak_gflops", "versions")
    return Comparison(key, **{name: result[name] for name in names}, disturbance="busy" if result["busy"] else None)


def summary(results: list[Result]) -> dict[str, str]:
    """A row's cells in the table over the fastest peer."""
    timed = [result for result in results if result["peers"]]
    if not timed:
        return {"Speed": "no peer"}
    mean = geometric_mean([Speedup(x["speedup"], *x["speedup_interval"]) for x in timed])
    untuned = statistics.geometric_mean(min(x["peers"].values()) / x["default_seconds"] for x in timed)
    share_of_peak = statistics.geometric_mean(x["gflops"] / x["peak_gflops"] for x in timed)
    wins = Counter(min(x["peers"], key=x["peers"].get) for x in timed)
    is_suite = len(timed) > 1
    return {
        "Speed": f"**{mean.value:.2f}**" + (" (busy)" if any(x["busy"] for x in timed) else ""),
        "Interval": mean.interval,
        "Worst": f"{min(x['speedup'] for x in timed):.2f}" if is_suite else "",
        "Untuned": f"{untuned:.2f}",
        "Of peak": f"{share_of_peak:.0%}",
        "Fastest peer": ", ".join(f"{name} ({count})" if is_suite else name for name, count in wins.most_common()),
    }


def over_each_peer(results: list[Result]) -> dict[str, str]:
    """A row's cells in the table of single peers. A peer's mean counts the workloads that it computes."""
    cells = {}
    for name in dict.fromkeys(name for result in results for name in result["peers"]):
        speedups = [x["peers"][name] / x["seconds"] for x in results if name in x["peers"]]
        cells[name] = f"{statistics.geometric_mean(speedups):.2f}"
    return cells


def markdown_table(lines: list[dict[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    cells = [headings, ["---"] * len(headings), *([line.get(heading, "") for heading in headings] for line in lines)]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def report(measured: dict[tuple[str, int], list[Result]]) -> str:
    tables = [
        markdown_table(
            [{"Work": f"`{name}`", "Threads": str(n), **cells(each)} for (name, n), each in measured.items()]
        )
        for cells in (summary, over_each_peer)
    ]
    versions = {name: text for results in measured.values() for x in results for name, text in x["versions"].items()}
    return "\n".join([*tables, f"Peers: {'; '.join(f'{name} {text}' for name, text in versions.items())}\n"])


def main() -> None:
    known = [*(row.name for row in ROWS), *GROUPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(known)}")
    parser.add_argument("--search", action="store_true", help="tune anew, without starting from winners.jsonl")
    parser.add_argument("--scale", type=float, default=1, help="a factor for every tuning budget; 0 tunes nothing")
    parser.add_argument("--threads", type=int, help="time only the rows with this many threads")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(known):
        parser.error(f"there is no row {unknown.pop()}")
    names = [name for each in options.rows for name in GROUPS.get(each, [each])] or known

    FOLDER.mkdir(parents=True, exist_ok=True)
    if not options.search and WINNERS.exists():
        tilewright("db", "merge", WINNERS)
    measured = {}
    for row in (each for each in ROWS if each.name in names):
        for threads in (each for each in row.threads if options.threads in (None, each)):
            measured[row.name, threads] = measure(row, threads, options.scale, options.search)
            (FOLDER / "tables.md").write_text(report(measured))  # A run that is stopped leaves what it has so far.
    print(report(measured), end="")
    if any(result["busy"] for results in measured.values() for result in results):
        sys.exit("the machine was busy for the marked rows; the same command times them again")


if __name__ == "__main__":
    main()
