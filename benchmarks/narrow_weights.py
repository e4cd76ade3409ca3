"""Products with weights by group: `narrow_weights.py RESULTS.json [--threads N...]`. A stopped run resumes.

Each model is a chain of `MatMulNBits` nodes with SmolLM2-135M's shapes, so long that its weights fit in no cache. It is
timed untuned, in rounds that alternate with ONNX Runtime and with a loop that only reads as many bytes.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tilewright.backends.cpu import CpuDevice
from tilewright.codegen.probes import generate_stream
from tilewright.targets.host import host_target

BLOCK, ROUNDS = 32, 9
SIZES = (576, 1536, 576, 576)
"""The width of the activations before and after each product of one layer."""
CASES = {
    "int4, int8 activations": (4, 4),
    "int4, f32 activations": (4, 0),
    "int8, int8 activations": (8, 4),
}
"""The bits of a code, and the `accuracy_level`."""
ROWS = (1, 16, 128)


def chain(bits: int, level: int, rows: int, nbytes: int) -> tuple[Any, int, int]:
    """A model whose weights take about so many bytes, the bytes that they do take, and their number."""
    rng, nodes, weights, count = np.random.default_rng(0), [], [], 0
    per_layer = sum(k * n for k, n in pairwise(SIZES)) * (bits / 8 + 4 / BLOCK)
    for _ in range(math.ceil(nbytes / per_layer)):
        for k, n in pairwise(SIZES):
            at = len(nodes)
            codes = rng.integers(0, 256, (n, k // BLOCK, BLOCK * bits // 8), np.uint8)
            # With these scales, activations neither grow nor shrink along the chain.
            scales = rng.choice([-1, 1], (n, k // BLOCK)) * math.sqrt(12 / k) / 2**bits
            weights += [numpy_helper.from_array(codes, f"b{at}"), numpy_helper.from_array(scales.astype("f"), f"s{at}")]
            options = {"K": k, "N": n, "bits": bits, "block_size": BLOCK, "accuracy_level": level}
            names = [f"x{at}", f"b{at}", f"s{at}"]
            nodes.append(helper.make_node("MatMulNBits", names, [f"x{at + 1}"], domain="com.microsoft", **options))
            count += k * n
    first, last = (helper.make_tensor_value_info(f"x{x}", TensorProto.FLOAT, (rows, SIZES[0])) for x in (0, len(nodes)))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), sum(len(x.raw_data) for x in weights), count


def measure(bits: int, level: int, rows: int, threads: int) -> dict[str, float]:
    target = host_target()
    # Many rows take long, and are bound by arithmetic, so their chain is shorter.
    model, nbytes, count = chain(bits, level, rows, 4 * target.caches.l3 if rows == 1 else target.caches.l3 // 2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Its threads spin within a call only.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    x = np.random.default_rng(1).standard_normal((rows, SIZES[0]), np.float32)
    calls: dict[str, Callable[[], Any]] = {
        "ours": partial(tw.compile(model, threads=threads), x),
        "theirs": partial(session.run, None, {"x0": x}),
    }
    share = nbytes // threads // 4096 * 4096
    if rows == 1:
        calls["stream"] = partial(CpuDevice(target).probe(generate_stream(target, threads, share), threads, share), 1)
    rounds = [{name: seconds_of(call) for name, call in calls.items()} for _ in range(1 + ROUNDS)][1:]
    row = {
        "GFLOP/s": 2e-9 * rows * count / min(each["ours"] for each in rounds),
        "over ONNX Runtime": statistics.median(each["theirs"] / each["ours"] for each in rounds),
    }
    if rows == 1:
        row["memory GB/s"] = 1e-9 * share * threads / min(each["stream"] for each in rounds)
        row["of the bandwidth"] = statistics.median(each["stream"] / each["ours"] for each in rounds)
    return row


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cases(threads: list[int]) -> Iterator[tuple[str, Callable[[], dict[str, float]]]]:
    for count in threads:
        for rows in ROWS:
            for name, (bits, level) in CASES.items():
                yield f"{name}; rows={rows}; threads={count}", partial(measure, bits, level, rows, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    given = parser.parse_args()
    results = json.loads(given.results.read_text()) if given.results.exists() else {}
    print(host_target())
    for name, run in cases(given.threads):
        if name not in results:
            results[name] = run()
            given.results.write_text(json.dumps(results, indent=1))
        print(f"{name}:", ", ".join(f"{value:.3g} {what}" for what, value in results[name].items()), flush=True)


if __name__ == "__main__":
    main()
