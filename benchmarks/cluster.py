"""Measures how busy a campaign keeps 32 workers whose trials each take a simulated second: `cluster.py [SOURCE...]`.

Dask, the search and the database are real. The workers share one process, and the campaign has its own.
"""

import asyncio
import logging
import sys
import tempfile
import time
import zlib
from collections.abc import Sequence

from tilewright.backends import Artifact, Knobs
from tilewright.measure.results import Timing
from tilewright.measure.station import Report, Station, scheduler_at, worker_for
from tilewright.schedules.key import Key
from tilewright.targets.host import host_target

WORKERS, TRIALS = 32, 2048
spans: list[tuple[float, float]] = []


class Simulated(Station):
    def try_schedule(self, key: Key, schedule: Knobs, best_ratio: float) -> Report:
        return self.race(key, [schedule], 1.0)

    def race(self, key: Key, schedules: Sequence[Knobs], seconds: float) -> Report:
        start = time.monotonic()
        time.sleep(1.0 if len(schedules) == 1 else 2.0)
        spans.append((start, time.monotonic()))
        times = [1e-3 * (1 + zlib.crc32(repr(each).encode()) / 2**32) for each in schedules]
        return Report(
            [(Artifact(b""), Timing((x,) * 9, (1e-5,) * 10)) for x in times], self.machine, spans[-1][1] - start
        )


async def main(sources: Sequence[str]) -> None:
    async with scheduler_at("tcp://127.0.0.1:0") as scheduler:
        stations = [Simulated([host_target()], 1, "{}") for _ in range(WORKERS)]
        workers = await asyncio.gather(*(worker_for(each, scheduler.address).start() for each in stations))
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--cluster", scheduler.address, "--db", f"{folder}/db", "--trials", str(TRIALS // len(sources))]
            campaign = await asyncio.create_subprocess_exec(
                sys.executable, "-Pm", "tilewright", "tune", *sources, *flags, "--quiet"
            )
            await campaign.wait()
        await asyncio.gather(*(worker.close() for worker in workers))
    elapsed, busy = max(end for _, end in spans) - min(spans)[0], sum(end - start for start, end in spans)
    print(f"{len(spans)} jobs in {elapsed:.0f} s: {WORKERS} workers were {busy / WORKERS / elapsed:.1%} busy")


logging.disable(logging.WARNING)
asyncio.run(main(sys.argv[1:] or ["matmul:128x768x768"]))
