"""A campaign's side of a Dask cluster: what the workers offer, and the jobs that they are sent."""

import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from typing import Any, Self

from tilewright.ir.errors import ClusterError, Error
from tilewright.schedules.key import Setting
from tilewright.targets.lookup import resolve_target
from tilewright.targets.target import Target

from .runner import OutOfTimeError
from .station import CONNECT_SECONDS, NAME, Report, at_station, dask_module, offer, parse_address

JOIN_SECONDS = 10.0
"""How long a campaign waits for its first worker."""
PATIENCE_SECONDS = 600.0
"""How long it waits once all its workers have gone."""
_POLL_SECONDS = 0.5


class Cluster:
    def __init__(self, address: str) -> None:
        parse_address(address)
        self.address, self._dask = address, dask_module()
        try:
            self._client = self._dask.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, RuntimeError, TypeError) as error:
            raise ClusterError(f"cannot reach a scheduler at {address} ({error}); run `tilewright scheduler`") from None
        self._offers: list[tuple[str, float]] = []
        self._asked, self._deserted = -math.inf, math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def settle(self, name: str | None, threads: int | None) -> tuple[Target, int]:
        """The target as a worker describes it, and the threads: by default the only target, and all its cores."""
        until = time.monotonic() + JOIN_SECONDS
        while True:
            offered = sorted({resource.split()[1] for resource, _ in self.offers()})
            if name is None and len(offered) > 1:
                raise ClusterError(
                    f"the workers at {self.address} offer {', '.join(offered)}; choose one with --target"
                )
            target = resolve_target(name or next(iter(offered), "host"))
            if cores := [int(x) for resource, x in self.offers() if resource == offer(target) and x >= (threads or 1)]:
                described = self._submit(offer(target), 1, "describe", target.name)
                while not self.wait([described], Setting(target, 1), math.inf, lambda _: None):
                    pass
                with self._connected():
                    return described.result(), threads or min(cores)
            if time.monotonic() > until:
                raise ClusterError(self._why_none(target, threads or 1))
            time.sleep(_POLL_SECONDS)

    def offers(self) -> list[tuple[str, float]]:
        if time.monotonic() > self._asked + _POLL_SECONDS:
            with self._connected():
                workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"].values()
            self._offers = [x for worker in workers for x in worker["resources"].items() if x[0].startswith(f"{NAME} ")]
            self._asked = time.monotonic()
        return self._offers

    def workers(self, setting: Setting) -> int:
        wanted = offer(setting.target)
        return sum(resource == wanted and cores >= setting.threads for resource, cores in self.offers())

    def submit(self, setting: Setting, method: str, *arguments: Any) -> Future[Report]:
        """Dask gives a job to another worker if its own dies."""
        return self._submit(offer(setting.target), setting.threads, method, *arguments)

    def wait(
        self, jobs: Collection[Future[Any]], setting: Setting, deadline: float, say: Callable[[str], None]
    ) -> set[Future[Any]]:
        """Those that have ended, after a short wait for any."""
        done, now = wait(jobs, _POLL_SECONDS, FIRST_COMPLETED).done, time.monotonic()
        if not done and now > deadline:
            raise OutOfTimeError
        if done or self.workers(setting):
            self._deserted = math.inf
        elif self._deserted == math.inf:
            self._deserted = now
            say(f"warning: no worker for {setting.target} is left; waiting for one to join")
        elif now > self._deserted + PATIENCE_SECONDS:
            raise ClusterError(f"{self._why_none(setting.target, setting.threads)}; finished trials are stored")
        return done

    def report(self, job: Future[Report]) -> Report | None:
        """None for a job under which several workers died. Like any trial cut short, it counts for nothing."""
        with self._connected():
            try:
                return job.result()
            except self._dask.KilledWorker:
                return None
            except (Error, OSError) as error:
                if self._client.status != "running":
                    raise
                raise ClusterError(f"a worker cannot measure: {error}; finished trials are stored") from None

    def _submit(self, resource: str, cores: int, method: str, *arguments: Any) -> Future[Any]:
        with self._connected():
            executor = self._client.get_executor(pure=False, resources={resource: cores})
            job: Future[Any] = executor.submit(at_station, method, *arguments)
        return job

    @contextmanager
    def _connected(self) -> Any:
        try:
            if self._client.status != "running":
                raise CancelledError
            yield
        except (CancelledError, OSError):
            raise ClusterError(f"the scheduler at {self.address} is gone; the same command resumes") from None

    def _why_none(self, target: Target, threads: int) -> str:
        ours, offers = offer(target), self.offers()
        versions = sorted({resource.split()[2] for resource, _ in offers if resource.split()[1] == target.name})
        if any(resource == ours for resource, _ in offers):
            return f"no worker for {target} has {threads} cores; ask for fewer with --threads"
        if versions:
            theirs = f"the workers for {target} run Tilewright {', '.join(versions)}"
            return f"{theirs}, and this is {ours.split()[2]}; install the same everywhere"
        others = ", ".join(sorted({resource.split()[1] for resource, _ in offers})) or "nothing"
        remedy = f"run `tilewright worker {self.address} --target {target}` on such a machine"
        return f"no worker offers {target} (they offer {others}); {remedy}"
