"""What half a minute of tuning buys on a small network in NumPy, if its results may be 3% off.

Try: python examples/network.py out/demo.db
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import tilewright as tw

Array = NDArray[np.float32]
BATCH, WIDTH, LAYERS, TOLERANCE = 128, 768, 3, 0.03

rng = np.random.default_rng(0)
weights = [rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5 for _ in range(LAYERS)]


def network(x: Array) -> Array:
    for layer in weights:
        x = np.maximum(x @ layer, 0)
    return x


def milliseconds(function: Callable[[Array], Array], x: Array) -> float:
    time.sleep(0.2)  # The threads of the function that ran before fall asleep.
    function(x)
    start = time.perf_counter()
    for _ in range(20):
        function(x)
    return (time.perf_counter() - start) / 20 * 1000


def main(db: str) -> None:
    *samples, x = rng.standard_normal((13, BATCH, WIDTH), np.float32)
    tw.tune(network, samples=[{"x": each} for each in samples], tolerance=TOLERANCE, time="25s", db=db, quiet=True)
    contestants = {
        "NumPy": network,
        "Untuned": tw.compile(network, inputs=(x,), db=db),
        "Tuned": tw.compile(network, inputs=(x,), db=db, tolerance=TOLERANCE),
    }
    rounds = [{name: milliseconds(function, x) for name, function in contestants.items()} for _ in range(5)]
    exact = network(x)
    print(f"{LAYERS} layers of {WIDTH} on {BATCH} rows, with a tolerance of {TOLERANCE}:")
    for name, function in contestants.items():
        taken = statistics.median(each[name] for each in rounds)
        speed = statistics.median(each["NumPy"] / each[name] for each in rounds)
        distance = np.linalg.norm(function(x) - exact) / np.linalg.norm(exact)
        print(f"{name:8} {taken:6.2f} ms  {speed:5.2f}x NumPy  distance {distance:.1e}")


if __name__ == "__main__":
    main(sys.argv[1])
