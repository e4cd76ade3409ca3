"""Measures a model's start-up from its saved file against ONNX Runtime's, and the memory that serving it takes.

    saved_models.py minilm.onnx --shape input_ids=1x1..512 --threads 1

Every figure comes from a fresh process, with both files in the page cache. Sizes that are a range are `--length` for
the timings, and take 100 values up to `--longest` for the memory. Results are kept beside the saved file in `--folder`,
so a run that was stopped goes on where it was.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PRELUDE = """
import json, sys, time
start, job = time.perf_counter(), json.loads(sys.argv[1])
import numpy as np

def inputs(length=job["length"]):
    listed = job["inputs"].items()
    return {name: np.ones([length if n is None else n for n in shape], dtype) for name, (shape, dtype) in listed}

def compiled():
    import tilewright as tw
    return tw.compile(job["source"], shapes=job["shapes"], threads=job["threads"])

def loaded():
    import tilewright as tw
    return tw.load(job["saved"])

def peer():
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    session = onnxruntime.InferenceSession(job["source"], options, ["CPUExecutionProvider"])
    return lambda **arrays: session.run(None, arrays)

def resident():
    fields = dict(line.split(":") for line in open("/proc/self/status"))
    return [int(fields[name].split()[0]) / 1024 for name in ("VmRSS", "VmHWM")]
"""

SAVE = """
model = compiled()
model.save(job["saved"])
fixed = lambda shape: [n if isinstance(n, int) else None for n in shape]
print(json.dumps({name: (fixed(shape), dtype.name) for name, (shape, dtype) in model.inputs.items()}))
"""

START = "{opener}()(**inputs()); print(time.perf_counter() - start)"

SPEED = """
models, arrays, ratios = (loaded(), compiled()), inputs(), []
for _ in range(21):
    seconds = []
    for model in models:
        began = time.perf_counter()
        model(**arrays)
        seconds.append(time.perf_counter() - began)
    ratios.append(seconds[0] / seconds[1])
print(np.median(ratios))
"""

MEMORY = """
{warm_up}
interpreter, _ = resident()
model = {opener}()
is_ranged = any(None in shape for shape, _ in job["inputs"].values())
for length in np.random.default_rng(0).permutation(job["longest"])[:100] + 1 if is_ranged else [0]:
    model(**inputs(length))
print(json.dumps([interpreter, *resident()]))
"""

WARM_UPS = {
    "compiled": "import onnx, tilewright as tw; tw.compile(lambda x: x @ x, inputs=np.ones((4, 4), 'f'))",
    "loaded": "import tilewright as tw; tw.load",
    "peer": "import onnxruntime",
}
"""What counts as the interpreter: Python with the libraries that each way of serving needs."""


def run(script: str, job: dict[str, Any]) -> Any:
    command = [sys.executable, "-P", "-c", PRELUDE + script, json.dumps(job)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}))


def start_up(job: dict[str, Any], rounds: int) -> list[list[float]]:
    """For each round, our seconds and the peer's."""
    return [[run(START.format(opener=opener), job) for opener in ("loaded", "peer")] for _ in range(rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--shape", action="append", default=[])
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "tilewright-saved-models"))
    for flag, default in {"--threads": 1, "--length": 128, "--longest": 512, "--rounds": 7}.items():
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    name = "-".join([given.model.stem, *given.shape, str(given.threads)])
    saved, kept = given.folder / f"{name}.tw", given.folder / f"{name}.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    job = {"source": str(given.model), "saved": str(saved), "shapes": dict(each.split("=") for each in given.shape)}
    job |= {"threads": given.threads, "length": given.length, "longest": given.longest}

    def once(step: str, measure: Any, *arguments: Any) -> Any:
        if step not in results:
            results[step] = measure(*arguments)
            kept.write_text(json.dumps(results))
        return results[step]

    job["inputs"] = once("inputs", run, SAVE, job)
    print(f"{name}: the saved file has {saved.stat().st_size / 2**20:.1f} MiB")
    rounds = once("start-up", start_up, job, given.rounds)
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(peer / own for own, peer in rounds)
    print(
        f"import, load and first call: {ours:.3f} s, and {theirs:.3f} s with ONNX Runtime; "
        f"{statistics.median(ratios):.2f}x, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    )
    print(f"a call of the loaded model takes {once('speed', run, SPEED, job):.3f} times one of the compiled model")
    for opener, warm_up in WARM_UPS.items():
        interpreter, now, peak = once(opener, run, MEMORY.format(opener=opener, warm_up=warm_up), job)
        print(
            f"{opener}: {now - interpreter:.0f} MiB beyond the interpreter's {interpreter:.0f}; {peak:.0f} at the peak"
        )


if __name__ == "__main__":
    main()
