"""A cluster's worker and its scheduler. A worker does what a local campaign's runner does, one job at a time."""

import asyncio
import fcntl
import ipaddress
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from tilewright.backends.protocols import Artifact
from tilewright.backends.registry import backend_for
from tilewright.codegen.digest import generator_digest
from tilewright.ir.errors import ClusterError, Error, quote
from tilewright.schedules.key import Key
from tilewright.schedules.knobs import Knobs
from tilewright.targets.target import Target

from .results import Failure, Timing
from .runner import Runner, check_memory

NAME = "tilewright"
LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 10

# Dask samples its threads a hundred times a second, which would disturb the timings.
_QUIET = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "500ms"}


@dataclass(frozen=True)
class Report:
    """What a job gives: each schedule's artifact and outcome, and where and how long it ran."""

    results: Sequence[tuple[Artifact | None, Timing | Failure]]
    machine: str
    seconds: float


class Station:
    def __init__(self, targets: Sequence[Target], cores: int, machine: str) -> None:
        self.targets, self.cores, self.machine, self.runner = targets, cores, machine, Runner()

    def describe(self, name: str) -> Target:
        """The target of this name, with this machine's real caches."""
        return next(target for target in self.targets if target.name == name)

    def try_schedule(self, key: Key, schedule: Knobs, best_ratio: float) -> Report:
        with _alone(key) as start:
            (built,) = self.runner.compile(key, [schedule])
            result = (
                (None, built) if isinstance(built, Failure) else (built, self.runner.measure(key, built, best_ratio))
            )
            return Report([result], self.machine, time.monotonic() - start)

    def race(self, key: Key, schedules: Sequence[Knobs], seconds: float) -> Report:
        with _alone(key) as start:
            return Report(
                self.runner.race_schedules(key, schedules, seconds, {}), self.machine, time.monotonic() - start
            )


@dataclass(frozen=True)
class Reply:
    """What a job gave, or the error that ended it, with the address of the worker that ran it."""

    worker: str
    value: Any = None
    error: str | None = None


def at_station(method: str, pickled_arguments: bytes) -> Reply:
    """The task that Dask is given. It unpickles its own arguments, since that may fail on one machine alone."""
    worker = dask_module().get_worker()
    try:
        return Reply(worker.address, getattr(worker.extensions[NAME], method)(*pickle.loads(pickled_arguments)))
    except Exception as error:
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        return Reply(worker.address, error=f"{kind}{error}"[:500])


def offer(target: Target) -> str:
    """The name of a Dask resource, whose amount is the worker's cores. Only the same code gives the same name."""
    build = f"{generator_digest()[:8]}.{backend_for(target).version}.{sys.implementation.cache_tag}"
    return f"{NAME} {target} {metadata.version(NAME)}+{build}"


def dask_module() -> Any:
    try:
        import distributed
    except ImportError:
        raise ClusterError("a cluster needs Dask; run `pip install 'tilewright[cluster]'`") from None
    return distributed


def parse_address(address: str) -> tuple[str, str, int]:
    """Its protocol, host and port."""
    try:
        parts = urlsplit(address if "://" in str(address) else f"tcp://{address}")
        if parts.scheme in ("tcp", "tls") and parts.hostname and parts.port is not None:
            return parts.scheme, parts.hostname, parts.port
    except ValueError:
        pass
    raise ClusterError(f"a scheduler's address is tcp://HOST:PORT or tls://HOST:PORT, not {quote(address)}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def worker_for(station: Station, address: str, host: str | None = None) -> Any:
    """It listens on loopback if the scheduler does, and otherwise on the interface that reaches the scheduler."""
    protocol, scheduler, _ = parse_address(address)
    worker = dask_module().Worker(
        address,
        protocol=protocol,
        host=host or (LOOPBACK if is_loopback(scheduler) else None),
        dashboard_address=f"{LOOPBACK}:0",
        nthreads=1,
        memory_limit=0,
        death_timeout=3 * CONNECT_SECONDS,
        resources={offer(target): station.cores for target in station.targets},
    )
    worker.extensions[NAME] = station
    return worker


def scheduler_at(address: str) -> Any:
    protocol, host, port = parse_address(address)
    return dask_module().Scheduler(protocol=protocol, host=host, port=port, dashboard_address=f"{LOOPBACK}:0")


def serve(make: Callable[[], Any], address: str, on_start: Callable[[Any], None]) -> None:
    """Run a worker or a scheduler until it is stopped."""

    async def run() -> None:
        async with make() as node:
            on_start(node)
            await node.finished()

    dask_module()
    import dask

    logging.getLogger("distributed").setLevel(logging.WARNING)
    try:
        with dask.config.set(_QUIET):
            asyncio.run(run())
    except (OSError, RuntimeError, TypeError) as error:
        raise ClusterError(f"cannot use {address}: {str(error.__cause__ or '') or error}") from None


@contextmanager
def _alone(key: Key) -> Iterator[float]:
    """One user's workers on one machine take turns at each device."""
    check_memory(key)
    backend = key.setting.target.backend
    visible = "".join(filter(str.isalnum, os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]))
    folder = platformdirs.user_cache_path(NAME, ensure_exists=True)
    with (folder / f"{os.uname().nodename}-{backend}{(visible or '0') * (backend == 'cuda')}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield time.monotonic()
