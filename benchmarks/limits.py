"""How near we and the fastest peer come to what the machine allows: `limits.py DB SOURCE... [--threads N...]`.

A workload's *roof* is the longer of two times: that of its operations in a loop of nothing but multiply-adds, and that
of a loop which only reads as many bytes as its operands have. Both loops take turns with the contestants, and each
round has its own roof, since a shared machine's clock changes by a third within seconds.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

from run import markdown_table

from tilewright.backends.cpu import CpuBackend, CpuDevice
from tilewright.backends.verify_routines import verifier_for
from tilewright.codegen.probes import generate_peak, generate_stream, peak_flops
from tilewright.compiler.lookup import look_up
from tilewright.compiler.tasks import read_sources
from tilewright.database.store import Store
from tilewright.experiments.contest import OURS, fair_environment, our_contestants, peers_of, take_turns
from tilewright.ir.dtypes import F32
from tilewright.measure.rig import Rig
from tilewright.schedules.key import Key, Setting

ROUNDS = 15
PAGE = 4096


def shares_of_the_roof(key: Key, store: Store) -> tuple[float, float]:
    """Ours, and that of the fastest peer."""
    workload, target, threads = key.workload, key.setting.target, key.setting.threads
    device, nbytes = CpuDevice(target), max(PAGE, workload.nbytes // threads // PAGE * PAGE)
    rig, artifact = Rig(key, device), CpuBackend().compile(workload, look_up(store, key).schedule, target)
    runs = [(peer.name, peer.run) for peer in peers_of(key, rig, print)]
    runs += our_contestants({OURS: artifact}, verifier_for(workload, device), rig)
    runs += [("arithmetic", device.probe(generate_peak(target, F32, threads), threads))]
    runs += [("reading", device.probe(generate_stream(target, threads, nbytes), threads, nbytes))]
    times = take_turns(runs, threads, ROUNDS)
    calls = workload.flops / peak_flops(target, F32, threads)
    roofs = [max(calls * x, y) for x, y in zip(times.pop("arithmetic"), times.pop("reading"), strict=True)]
    shares = {name: statistics.median(x / y for x, y in zip(roofs, own, strict=True)) for name, own in times.items()}
    return shares.pop(OURS), max(shares.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db", type=Path)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    given, lines = parser.parse_args(), []
    with Store.for_reading(given.db) as store:
        for source in given.sources:
            for threads in given.threads:
                keys = [Key(each, Setting.resolve(threads=threads)) for each in read_sources(source).counts]
                ours, theirs = zip(*(shares_of_the_roof(key, store) for key in keys), strict=True)
                means = map(statistics.geometric_mean, (ours, theirs))
                cells = dict(zip(("Tilewright", "Fastest peer"), (f"{x:.0%}" for x in means), strict=True))
                lines.append({"Work": source, "Threads": str(threads), **cells, "Our worst": f"{min(ours):.0%}"})
    print(markdown_table(lines))


if __name__ == "__main__":
    if "TILEWRIGHT_IS_FAIR" not in os.environ:  # The peers read their settings as they are loaded.
        environment = os.environ | fair_environment() | {"TILEWRIGHT_IS_FAIR": "1"}
        os.execve(sys.executable, [sys.executable, *sys.argv], environment)
    main()
