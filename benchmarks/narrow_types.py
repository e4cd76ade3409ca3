"""Times int8 and bf16 against our own f32, side by side on one thread: `narrow_types.py DATABASE`."""

import statistics
import sys
from dataclasses import replace
from pathlib import Path

import tilewright as tw
from tilewright.backends.registry import backend_for, device_for
from tilewright.compiler.lookup import look_up
from tilewright.database.store import Store
from tilewright.frontends.suites import suite
from tilewright.ir.dtypes import BF16, INT8
from tilewright.ir.spec import parse_spec
from tilewright.measure.rig import Rig
from tilewright.measure.timing import Clock, Stopwatch
from tilewright.measure.verdict import relative_time
from tilewright.schedules.key import Key, Setting

TRIALS = 8
SETTING = Setting.resolve(threads=1)


def speedup(db: Path, wide: Key, narrow: Key) -> float:
    target, device = SETTING.target, device_for(SETTING.target)
    rigs, watches = [Rig(key, device) for key in (wide, narrow)], []
    with Store.for_reading(db) as store:
        for key, rig in zip((wide, narrow), rigs, strict=True):
            artifact = backend_for(target).compile(key.workload, look_up(store, key).schedule, target)
            watches.append(Stopwatch(device.timer(device.load(artifact), rig.arguments(artifact)), period=2))
    first, second = Clock(device.anchor(1)).race(watches, seconds=0.5)
    return relative_time(first.samples, second.samples)


def main(db: Path) -> None:
    decoding = [parse_spec(f"matmul:1x{sizes}:const") for sizes in ("8192x4096", "4096x11008")]
    for title, workloads, dtype in (("int8 on paper", suite("paper"), INT8), ("bf16 at M=1", decoding, BF16)):
        pairs = [(each, replace(each, dtype=dtype)) for each in workloads]
        tw.tune([str(each) for pair in pairs for each in pair], db=db, trials=TRIALS, threads=1, quiet=True)
        gains = [speedup(db, *(Key(each, SETTING) for each in pair)) for pair in pairs]
        print(f"{title}: {statistics.geometric_mean(gains):.2f}x f32, from {min(gains):.2f}x to {max(gains):.2f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
