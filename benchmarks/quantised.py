"""Times quantised files and lower precisions against ONNX Runtime and OpenVINO: `quantised.py FOLDER [NAME...]`.

The folder must hold the models from `networks.py` and their samples from `samples.py`. All the contestants of one model
take turns in the same rounds. Distances are from the f32 model, on samples that no calibration has seen. Results are
kept in the folder, so a run that was stopped goes on where it was.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from run import markdown_table

import tilewright as tw
from tilewright.compiler.precision.distance import as_tuple
from tilewright.experiments.contest import run_rounds
from tilewright.experiments.model_contest import mean_distances
from tilewright.experiments.peers.models import AS_GIVEN, FORMS, ModelPeers
from tilewright.experiments.peers.quantised_files import QuantisedFiles
from tilewright.ir.dtypes import F32
from tilewright.measure.timing import timed
from tilewright.measure.verdict import relative_time

NAMES = ("minilm", "resnet50", "mobilenet_v2", "distilgpt2")
ALL_FORMS = list(dict.fromkeys(form for forms in FORMS.values() for form in forms))
ROUNDS = 15
Results = dict[str, dict[str, Any]]
"""The `times` in each round and the `distance` of each contestant."""


def our_cases(
    files: QuantisedFiles, front: Sequence[float] = ()
) -> Iterator[tuple[str, list[str], Path, dict[str, Any]]]:
    """Each has a name, the forms that it is compared with, its file, and its options."""
    yield "f32", FORMS["f32"], files.model, {}
    if front:
        yield from ((f"tolerance {each:.3g}", [], files.model, {"tolerance": each}) for each in front)
        return
    yield "bf16", FORMS["bf16"], files.model, {"precision": "bf16"}
    yield "int8", ["dynamic", "8bit"], files.model, {"precision": "int8"}
    yield "int8, with samples", FORMS["int8"], files.model, {"precision": "int8", "samples": files.samples}
    if not files.has_convolutions:
        yield "int4", FORMS["int4"], files.model, {"precision": "int4"}
    for form in ("dynamic", "qdq", "qoperator", *["4bit"] * (not files.has_convolutions)):
        yield f"the {form} file", [form], files.path(form), {}


def measure(files: QuantisedFiles, threads: int, given: argparse.Namespace) -> Results:
    checks = samples_of(files.model, "check")
    inputs, shapes = checks[0], {name: array.shape for name, array in checks[0].items()}
    options = {"shapes": shapes, "threads": threads, "db": given.db or files.folder / "none.db"}
    models, front = {}, []
    if given.front:
        plans = tw.Database(given.db).plans(threads=threads)
        front = list(plans[plans.on_front & (plans.name == files.model.name)].distance)
    for name, _, path, more in our_cases(files, front):
        models[name] = tw.compile(path, **options, **more)
    entrants = ModelPeers(files.model, inputs, threads, partial(print, file=sys.stderr))
    peers = list(entrants.lowered(ALL_FORMS, files.samples, files.folder))

    def computer(model: Any) -> Callable[..., Any]:
        return lambda arrays: as_tuple(model(**arrays))

    computers = {name: computer(model) for name, model in models.items()}
    distances = mean_distances(computers | {x.contestant.name: x.compute for x in peers}, models["f32"], checks)
    runs = [(name, timed(partial(model, **inputs))) for name, model in models.items()]
    outcome = run_rounds([*runs, *((x.contestant.name, x.contestant.run) for x in peers)], {}, F32, threads, ROUNDS)
    if outcome.disturbance:
        sys.exit(f"the machine is busy: {outcome.disturbance}")
    return {name: {"times": times, "distance": distances[name]} for name, times in outcome.samples.items()}


def samples_of(model: Path, purpose: str) -> list[dict[str, Any]]:
    return [dict(np.load(each)) for each in sorted(model.with_suffix(".samples").glob(f"{purpose}*.npz"))]


def form_of(peer: str) -> str | None:
    is_peer = peer.startswith(("ONNX Runtime", "OpenVINO"))
    return peer.partition("(")[2].partition(")")[0] or AS_GIVEN if is_peer else None


def against_peers(files: QuantisedFiles, results: Results) -> Iterator[dict[str, str]]:
    """Each of our cases beside the fastest peer among its forms."""
    for name, forms, *_ in our_cases(files):
        ours = results[name]
        over = {x: relative_time(each["times"], ours["times"]) for x, each in results.items() if form_of(x) in forms}
        peer = min(over, key=over.__getitem__)
        yield {
            "Case": name,
            "ms": f"{1e3 * statistics.median(ours['times']):.2f}",
            "Speed": f"{over[peer]:.2f}",
            "Distance": f"{ours['distance']:.2g}",
            "Fastest peer": peer,
            "Its distance": f"{results[peer]['distance']:.2g}",
        }


def against_the_front(results: Results) -> Iterator[dict[str, str]]:
    """Each peer beside our fastest plan that is no farther from the exact model. All f32 runs count as exact."""
    ours = {name: each for name, each in results.items() if form_of(name) is None}
    for name, peer in results.items():
        if name not in ours:
            near = {x: each for x, each in ours.items() if each["distance"] <= max(peer["distance"], 1e-4)}
            over = {x: relative_time(peer["times"], each["times"]) for x, each in near.items()}
            best = max(over, key=over.__getitem__)
            yield {
                "Peer": name,
                "Its distance": f"{peer['distance']:.2g}",
                "Ours": best,
                "Distance": f"{near[best]['distance']:.2g}",
                "Speed": f"{over[best]:.2f}",
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--db", type=Path, help="a tuning database; by default the models are untuned")
    parser.add_argument("--front", action="store_true", help="compare the plans in the database with every peer")
    given = parser.parse_args()
    lines = []
    for name, threads in ((name, threads) for name in given.names for threads in given.threads):
        model = given.folder / f"{name}.onnx"
        files = QuantisedFiles(model, samples_of(model, "calibration"), given.folder)
        kept = given.folder / f"{name}-{threads}-{'front' if given.front else 'precisions'}.json"
        if not kept.exists():
            kept.write_text(json.dumps(measure(files, threads, given)))
        results = json.loads(kept.read_text())
        rows = against_the_front(results) if given.front else against_peers(files, results)
        lines += [{"Model": name, "Threads": str(threads), **row} for row in rows]
    print(markdown_table(lines))
    speeds = [float(line["Speed"]) for line in lines if line.get("Case") != "f32"]
    print(f"Geometric mean {math.prod(speeds) ** (1 / len(speeds)):.2f}, and at worst {min(speeds):.2f}")


if __name__ == "__main__":
    main()
