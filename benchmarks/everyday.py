"""Times a voice, an LSTM and a decoder against ONNX Runtime, and three stencils against NumPy and Numba.

    everyday.py FOLDER [NAME...] --threads 1 2

Every contestant's results are checked first. They then take turns, and each ratio is the median over the rounds.
Results are kept in the folder, so a run that was stopped goes on where it was.
"""

import argparse
import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from lengths import onnx_runtime

import tilewright as tw
from tilewright.experiments.intervals import median_speedup

SECONDS, LEAST_ROUNDS = 2.0, 11
RNG = np.random.default_rng(0)


def voice(_: Path) -> tuple[Path, dict[str, Any]]:
    """Piper, on 120 phonemes, with its noise scales at zero so that the audio can be compared."""
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    ids = RNG.integers(1, 100, (1, 120))
    return Path(path), {"input": ids, "input_lengths": np.array([120]), "scales": np.array([0, 1, 0], np.float32)}


def exported(module: torch.nn.Module, shape: tuple[int, ...], path: Path) -> tuple[Path, dict[str, Any]]:
    x = RNG.standard_normal(shape, np.float32)
    torch.onnx.export(module.eval(), (torch.from_numpy(x),), path, input_names=["x"], dynamo=False)
    return path, {"x": x}


def lstm(batch: int, folder: Path) -> tuple[Path, dict[str, Any]]:
    """Two bidirectional layers of 256, over 100 steps."""
    return exported(torch.nn.LSTM(128, 256, 2, bidirectional=True), (100, batch, 128), folder / f"lstm{batch}.onnx")


def decoder(folder: Path) -> tuple[Path, dict[str, Any]]:
    """DCGAN's generator, which makes four images of 64 by 64."""
    layers, widths = [], [100, 512, 256, 128, 64, 3]
    for number, (before, after) in enumerate(pairwise(widths)):
        layers.append(torch.nn.ConvTranspose2d(before, after, 4, *((2, 1) if number else (1, 0)), bias=False))
        layers += [torch.nn.BatchNorm2d(after), torch.nn.ReLU()] if after > 3 else [torch.nn.Tanh()]
    return exported(torch.nn.Sequential(*layers), (4, 100, 1, 1), folder / "decoder.onnx")


def jacobi(a: Any, b: Any) -> None:
    b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
    a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


def jacobi_loops(a: Any, b: Any) -> None:
    for x, y in ((a, b), (b, a)):
        for i in numba.prange(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                y[i, j] = 0.2 * (x[i, j] + x[i, j - 1] + x[i, j + 1] + x[i + 1, j] + x[i - 1, j])


def heat(u: Any) -> None:
    middle = u[1:-1, 1:-1, 1:-1]
    around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    middle += 0.1 * (around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * middle)


def heat_loops(u: Any) -> None:
    old = u.copy()
    for i in numba.prange(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            for k in range(1, u.shape[2] - 1):
                around = old[i + 1, j, k] + old[i - 1, j, k] + old[i, j + 1, k] + old[i, j - 1, k]
                u[i, j, k] += 0.1 * (around + old[i, j, k + 1] + old[i, j, k - 1] - 6 * old[i, j, k])


def reaction(u: Any, v: Any) -> tuple[Any, Any]:
    """A step of Gray and Scott's reaction and diffusion, on a torus."""

    def laplacian(x: Any) -> Any:
        return np.roll(x, 1, 0) + np.roll(x, -1, 0) + np.roll(x, 1, 1) + np.roll(x, -1, 1) - 4 * x

    uvv = u * v * v
    return u + 0.16 * laplacian(u) - uvv + 0.035 * (1 - u), v + 0.08 * laplacian(v) + uvv - 0.095 * v


def reaction_loops(u: Any, v: Any) -> tuple[Any, Any]:
    (rows, columns), new_u, new_v = u.shape, np.empty_like(u), np.empty_like(v)
    for row in numba.prange(rows):
        i = np.int64(row)
        below = i + 1 if i + 1 < rows else 0
        for j in range(columns):
            right, uvv = j + 1 if j + 1 < columns else 0, u[i, j] * v[i, j] * v[i, j]
            of_u = u[i - 1, j] + u[below, j] + u[i, j - 1] + u[i, right] - 4 * u[i, j]
            of_v = v[i - 1, j] + v[below, j] + v[i, j - 1] + v[i, right] - 4 * v[i, j]
            new_u[i, j] = u[i, j] + 0.16 * of_u - uvv + 0.035 * (1 - u[i, j])
            new_v[i, j] = v[i, j] + 0.08 * of_v + uvv - 0.095 * v[i, j]
    return new_u, new_v


MODELS = {"voice": voice, "lstm-1": partial(lstm, 1), "lstm-16": partial(lstm, 16), "decoder": decoder}
STENCILS = {
    "jacobi": (jacobi, jacobi_loops, [(1000, 1000)] * 2),
    "heat": (heat, heat_loops, [(100, 100, 100)]),
    "reaction": (reaction, reaction_loops, [(512, 512)] * 2),
}


def race(contestants: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The first one's milliseconds, and its speed over each of the others."""
    rounds: dict[str, list[float]] = {name: [] for name in contestants}
    deadline, (ours, *peers) = time.monotonic() + SECONDS, contestants
    while len(rounds[ours]) < LEAST_ROUNDS or time.monotonic() < deadline:
        for name, call in contestants.items():
            time.sleep(0.01)  # The threads of the last one go to sleep.
            call()
            began = time.perf_counter()
            call()
            rounds[name].append(time.perf_counter() - began)
    speedups = {name: median_speedup(rounds[name], rounds[ours]).value for name in peers}
    return {"ms": 1e3 * float(np.median(rounds[ours])), **speedups}


def time_model(name: str, folder: Path, threads: int, db: Path) -> dict[str, float]:
    path, inputs = MODELS[name](folder)
    ours, theirs = tw.compile(path, threads=threads, db=db), onnx_runtime(path, threads)
    results = ours(**inputs)
    for own, other in zip(results if isinstance(results, tuple) else [results], theirs(**inputs), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4, strict=True)
    return race({"ours": partial(ours, **inputs), "ONNX Runtime": partial(theirs, **inputs)})


def time_stencil(name: str, _: Path, threads: int, db: Path) -> dict[str, float]:
    function, loops, shapes = STENCILS[name]
    numba.set_num_threads(threads)
    forms = {"ours": tw.jit(function, threads=threads, db=db), "NumPy": function}
    forms["Numba"] = numba.njit(loops, parallel=threads > 1, fastmath={"contract", "reassoc"})
    start = [RNG.random(shape) for shape in shapes]
    arguments = {name: [x.copy() for x in start] for name in forms}
    results = {name: form(*arguments[name]) or arguments[name] for name, form in forms.items()}
    for result in results.values():
        np.testing.assert_allclose(result, results["NumPy"], atol=1e-12)
    return race({name: partial(form, *arguments[name]) for name, form in forms.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS, *STENCILS])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--db", type=Path, help="a tuning database; by default nothing is tuned")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    kept = given.folder / f"everyday-{given.db.stem if given.db else 'untuned'}.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    print("| Work | Threads | ms | Speed |\n|---|---|---|---|")
    for name in given.names:
        for threads in given.threads:
            if (step := f"{name}/{threads}") not in results:
                timer = time_model if name in MODELS else time_stencil
                results[step] = timer(name, given.folder, threads, given.db or given.folder / "none.db")
                kept.write_text(json.dumps(results))
            speeds = ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in results[step].items() if peer != "ms")
            print(f"| {name} | {threads} | {results[step]['ms']:.2f} | {speeds} |", flush=True)


if __name__ == "__main__":
    main()
