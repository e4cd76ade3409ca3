"""Times one model that was compiled for a range of sizes, against ONNX Runtime and against models for one size.

    lengths.py minilm.onnx --shape input_ids=1x1..512 --threads 1 2

The mixed requests have sizes drawn evenly from the range, and each is timed on its first call. The two runtimes take
turns at each request. Results are kept in `--folder`, so a run that was stopped goes on where it was.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw

SECONDS_PER_SIZE = 2.0
LEAST_ROUNDS = 9


def request(model: Any, size: int) -> dict[str, Any]:
    """Inputs in which every size that varies is `size`. Ones are valid as tokens, masks and pixels."""
    return {
        name: np.ones([size if isinstance(n, range) else n for n in shape], dtype)
        for name, (shape, dtype) in model.inputs.items()
    }


def onnx_runtime(path: Path, threads: int) -> Callable[..., Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Its threads must not spin in our turn.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda **arrays: session.run(None, arrays)


def seconds_of(model: Callable[..., Any], arrays: dict[str, Any]) -> float:
    began = time.perf_counter()
    model(**arrays)
    return time.perf_counter() - began


def mixed(ranged: Any, peer: Callable[..., Any], count: int) -> list[float]:
    """The seconds that we and the peer take for all the requests."""
    values = next(n for shape, _ in ranged.inputs.values() for n in shape if isinstance(n, range))
    totals = np.zeros(2)
    for size in np.random.default_rng(0).integers(values[0], values[-1] + 1, count):
        arrays = request(ranged, int(size))
        totals[0] += seconds_of(ranged, arrays)
        time.sleep(0.002)  # Our threads go to sleep.
        totals[1] += seconds_of(peer, arrays)
    return [float(each) for each in totals]


def one_size(ranged: Any, compile: Callable[..., Any], size: int) -> list[float]:
    """The median seconds of the ranged model, and the median of its time over that of a model for this size alone."""
    arrays = request(ranged, size)
    fixed = compile(shapes={name: array.shape for name, array in arrays.items()})
    rounds: list[Sequence[float]] = []
    deadline = time.monotonic() + SECONDS_PER_SIZE
    while len(rounds) < LEAST_ROUNDS or time.monotonic() < deadline:
        # Each runs twice, so that it finds its own weights in the cache.
        rounds.append([min(seconds_of(model, arrays) for _ in range(2)) for model in (ranged, fixed)])
    ours, alone = np.transpose(rounds)
    return [float(np.median(ours)), float(np.median(ours / alone))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shape", action="append", required=True)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sizes", type=int, nargs="*", default=[1, 7, 33, 128, 509])
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--db", type=Path, help="a tuning database; by default the models are untuned")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "tilewright-lengths"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    kept = given.folder / ("-".join([given.model.stem, *given.shape, given.db.stem if given.db else "untuned"]))
    results = json.loads(kept.read_text()) if kept.exists() else {}

    def once(step: str, measure: Callable[[], list[float]]) -> list[float]:
        if step not in results:
            results[step] = measure()
            kept.write_text(json.dumps(results))
        return list(results[step])

    def report(threads: int) -> None:
        compile = partial(tw.compile, given.model, threads=threads, db=given.db or given.folder / "none.db")
        ranged = compile(shapes=dict(each.split("=") for each in given.shape))
        work = f"{given.requests} mixed requests"
        ours, theirs = once(
            f"{work}/{threads}", lambda: mixed(ranged, onnx_runtime(given.model, threads), given.requests)
        )
        print(f"| {threads} | {work} | {ours * 1e3:.1f} | {theirs / ours:.2f}x ONNX Runtime |", flush=True)
        for size in given.sizes:
            ours, ratio = once(f"{size}/{threads}", partial(one_size, ranged, compile, size))
            print(f"| {threads} | size {size} | {ours * 1e3:.1f} | {1 / ratio:.2f}x its own model |", flush=True)

    print("| Threads | Work | ms | Speed |\n|---|---|---|---|")
    for threads in given.threads:
        report(threads)


if __name__ == "__main__":
    main()
