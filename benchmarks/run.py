"""Times every published row against its peers, and prints the table of docs/performance.md.

It starts from the winners in winners.jsonl, and only tunes what has none for this machine. A stopped run resumes.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = Path("out/benchmarks")
WINNERS, DB = HERE / "winners.jsonl", FOLDER / "tuning.db"
PEERS = {
    "BLAS": {"OpenBLAS", "MKL", "BLIS"},
    "libxsmm": {"libxsmm"},
    "ONNX Runtime": {"ONNX Runtime"},
    "PyTorch or ONNX Runtime": {"PyTorch", "ONNX Runtime"},
}


@dataclass(frozen=True)
class Row:
    name: str
    source: str
    """With its flags."""
    budget: str = "--trials 32"
    peers: tuple[str, ...] = ("BLAS",)
    threads: tuple[int, ...] = (1, 2)


def model(name: str, file: str, seconds: int, flags: str = "", threads: tuple[int, ...] = (1, 2)) -> Row:
    budget = f"--time {seconds}s" if seconds else ""
    return Row(name, f"{FOLDER}/{file}.onnx {flags}", budget, ("ONNX Runtime",), threads)


ROWS = [
    Row("small", "suite:small", "--trials 192", ("BLAS", "libxsmm"), (1,)),
    Row("skinny", "suite:skinny", "--trials 64"),
    Row("odd", "suite:odd"),
    Row("square", "suite:square"),
    Row("paper", "suite:paper"),
    Row("paper-layers", "suite:paper-layers", peers=("BLAS", "ONNX Runtime")),
    Row("unseen", str(HERE / "unseen.txt")),
    Row("4096-fast", "matmul:4096x4096x4096:fast --rounds=5", "--trials 8", threads=(1,)),
    *(
        Row(suite, f"suite:{suite}", "--trials 24", ("PyTorch or ONNX Runtime",), (1,))
        for suite in ("resnet50", "depthwise", "softmax", "layernorm", "attention")
    ),
    model("mlp", "mlp", 40),
    model("minilm-128", "minilm", 35, "--shape input_ids=1x128"),
    model("minilm-16", "minilm", 35, "--shape input_ids=1x16"),
    model("resnet18", "resnet18", 50),
    model("resnet18-fast", "resnet18", 70, "--fast"),
    model("mobilenet-v2", "mobilenet_v2", 50),
    model("distilgpt2", "distilgpt2", 0, "--rounds=7", (2,)),
    model("vit-base", "vit", 0, "--rounds=7", (2,)),
]
QUICK = ("small", "odd", "minilm-16")


def tilewright(*arguments: object) -> str:
    command = [sys.executable, "-Pm", "tilewright", *map(str, arguments), "--db", str(DB)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(row: Row, threads: int, searches: bool) -> list[dict]:
    stem = f"{FOLDER}/{row.name}-{threads}"
    if not (result := Path(f"{stem}.json")).exists():
        if ".onnx" in row.source:
            subprocess.run([sys.executable, HERE / "networks.py", FOLDER, Path(row.source.split()[0]).stem], check=True)
        source = [each for each in row.source.split() if not each.startswith("--rounds")]
        wanted = {each["workload"] for each in json.loads(tilewright("tasks", *source, "--format", "json"))}
        stored = (
            json.loads(tilewright("best", "--target", "host", "--threads", threads, "--format", "json"))
            if DB.exists()
            else []
        )
        unfinished = Path(f"{stem}.tuning")
        if row.budget and (unfinished.exists() or wanted - {each["workload"] for each in stored} or searches):
            unfinished.touch()
            tilewright("tune", *source, *row.budget.split(), "--threads", threads, "--quiet")
            unfinished.unlink()
        flags = ["--threads", threads, "--format", "json", "--plot", f"{stem}.png"]
        result.write_text(tilewright("bench", *row.source.split(), *flags))
    return json.loads(result.read_text())


def cells(results: list[dict], peers: set[str]) -> str:
    """The geometric mean, the worst case, the mean with default schedules, and the share of the peak."""
    timed = [(x, min(times)) for x in results if (times := [x["peers"][name] for name in peers & x["peers"].keys()])]
    if not timed:
        return "no peer | | |"
    tuned, untuned = ([best / x[field] for x, best in timed] for field in ("seconds", "default_seconds"))
    peak = statistics.geometric_mean(x["gflops"] / x["peak_gflops"] for x in results)
    worst = f"{min(tuned):.2f}" * (len(tuned) > 1)
    return (
        f"**{statistics.geometric_mean(tuned):.2f}** | {worst} | {statistics.geometric_mean(untuned):.2f} | {peak:.0%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(row.name for row in ROWS)}; or quick")
    parser.add_argument("--search", action="store_true", help="tune anew, and not start from winners.jsonl")
    options = parser.parse_args()
    names = QUICK if options.rows == ["quick"] else options.rows
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not options.search and WINNERS.exists():
        tilewright("db", "merge", WINNERS)
    print(
        "| Work | Over | 1 thread | Worst | Untuned | Of peak | 2 threads | Worst | Untuned | Of peak |",
        "|---" * 10 + "|",
        sep="\n",
    )
    for row in (each for each in ROWS if not names or each.name in names):
        results = {threads: measure(row, threads, options.search) for threads in row.threads}
        for peer in row.peers:
            both = (cells(results[threads], PEERS[peer]) if threads in results else " | | |" for threads in (1, 2))
            print(f"| `{row.name}` | {peer} | {' | '.join(both)} |", flush=True)
