"""A campaign's side of a Dask cluster: what the workers offer, and the jobs that they are sent."""

import math
import pickle
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from tilewright.ir.errors import ClusterError
from tilewright.schedules.key import Key, Setting
from tilewright.targets.lookup import resolve_target
from tilewright.targets.target import Target

from .roster import Roster
from .runner import OutOfTimeError
from .station import CONNECT_SECONDS, NAME, Reply, at_station, dask_module, offer, parse_address

JOIN_SECONDS = 10.0
"""How long a campaign waits for its first worker."""
PATIENCE_SECONDS = 600.0
"""How long it waits once all its workers have gone."""
_POLL_SECONDS = 0.5


@dataclass(eq=False)
class Job:
    """One call of a `Station`'s method. If a worker fails on it, it is sent again."""

    setting: Setting
    key: Key | None
    method: str
    pickled_arguments: bytes
    future: Future[Reply] = field(default_factory=Future)
    confined_to: list[str] | None = None
    """The only workers that may take it, if some are ruled out."""
    result: Any = None
    """None if it was cut short, or refused."""
    refusal: str | None = None
    """Why no worker can do it."""


class Cluster:
    def __init__(self, address: str) -> None:
        parse_address(address)
        self.address, self._dask = address, dask_module()
        try:
            self._client = self._dask.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, RuntimeError, TypeError) as error:
            raise ClusterError(f"cannot reach a scheduler at {address} ({error}); run `tilewright scheduler`") from None
        self._offers: list[tuple[str, str, float]] = []
        self._asked, self._deserted = -math.inf, math.inf
        self._roster = Roster()
        self._warned: set[tuple[str, str]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def settle(self, name: str | None, threads: int | None) -> tuple[Target, int]:
        """The target as a worker describes it, and the threads: by default the only target, and all its cores."""
        until = time.monotonic() + JOIN_SECONDS
        while True:
            offered = sorted({resource.split()[1] for _, resource, _ in self.offers()})
            if name is None and len(offered) > 1:
                raise ClusterError(
                    f"the workers at {self.address} offer {', '.join(offered)}; choose one with --target"
                )
            target = resolve_target(name or next(iter(offered), "host"))
            if cores := self._cores(Setting(target, threads or 1)):
                return self._described(target), threads or min(cores.values())
            if time.monotonic() > until:
                raise ClusterError(self._why_none(target, threads or 1))
            time.sleep(_POLL_SECONDS)

    def offers(self) -> list[tuple[str, str, float]]:
        """Each worker's address, with each resource that it offers and its cores."""
        if time.monotonic() > self._asked + _POLL_SECONDS:
            with self._connected():
                workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
            self._offers = [
                (address, resource, cores)
                for address, worker in workers.items()
                for resource, cores in worker["resources"].items()
                if resource.startswith(f"{NAME} ")
            ]
            self._asked = time.monotonic()
        return self._offers

    def workers(self, setting: Setting) -> list[str]:
        """The addresses of those that offer the setting's target, and have enough cores."""
        return list(self._cores(setting))

    def submit(self, key: Key, method: str, *arguments: Any) -> Job:
        """Have a worker call a method of its `Station` on the key and the arguments."""
        job = Job(key.setting, key, method, pickle.dumps((key, *arguments)))
        self._place(job, self._roster.able)
        return job

    def wait(self, jobs: Collection[Job], setting: Setting, deadline: float, say: Callable[[str], None]) -> list[Job]:
        """The jobs that have ended, after a short wait for any."""
        replied = wait([job.future for job in jobs], _POLL_SECONDS, FIRST_COMPLETED).done
        ended = [job for job in jobs if job.future in replied and self._receive(job, say)]
        now = time.monotonic()
        if not ended and now > deadline:
            raise OutOfTimeError
        for job in jobs:
            if job.confined_to and not job.future.done() and set(job.confined_to).isdisjoint(self.workers(job.setting)):
                job.future.cancel()  # All the workers that could take it have gone.
                self._place(job, self._roster.able)
        if replied or self.workers(setting):
            self._deserted = math.inf
        elif self._deserted == math.inf:
            self._deserted = now
            say(f"warning: no worker for {setting.target} is left; waiting for one to join")
        elif now > self._deserted + PATIENCE_SECONDS:
            raise ClusterError(f"{self._why_none(setting.target, setting.threads)}; finished trials are stored")
        return ended

    def require_a_sound_worker(self, setting: Setting) -> None:
        """Raise an error if the latest job of every worker has failed."""
        workers = self.workers(setting)
        if workers and all(each in self._roster.last_errors for each in workers):
            raise ClusterError(
                f"no worker can measure ({self._errors_of(workers)}); "
                "finished trials are stored, and the same command resumes once a worker is mended"
            )

    def _cores(self, setting: Setting) -> dict[str, int]:
        wanted = offer(setting.target)
        return {
            address: int(cores)
            for address, resource, cores in self.offers()
            if resource == wanted and cores >= setting.threads
        }

    def _described(self, target: Target) -> Target:
        job = Job(Setting(target, 1), None, "describe", pickle.dumps((target.name,)))
        self._place(job, self._roster.able)
        while not self.wait([job], job.setting, math.inf, lambda _: None):
            pass
        if not isinstance(job.result, Target):
            raise ClusterError(f"cannot learn about {target} from its workers: {job.refusal or 'they keep dying'}")
        return job.result

    def _place(self, job: Job, choose: Callable[[Sequence[str], Key | None], list[str]]) -> None:
        """Send a job to the workers that `choose` picks, or end it if they are all ruled out.

        If none is ruled out, the job is open to workers that join later too. Dask moves it if its worker dies.
        """
        workers = self.workers(job.setting)
        chosen = choose(workers, job.key)
        if workers and not chosen:
            if all(map(self._roster.is_left_out, workers)):
                self.require_a_sound_worker(job.setting)
            job.refusal = f"it failed on every worker ({self._errors_of(workers)})"
            job.future = Future()
            job.future.set_result(Reply(""))
            return
        job.confined_to = chosen if len(chosen) < len(workers) else None
        resources = {offer(job.setting.target): job.setting.threads}
        with self._connected():
            executor = self._client.get_executor(pure=False, resources=resources, workers=job.confined_to)
            job.future = executor.submit(at_station, job.method, job.pickled_arguments)

    def _receive(self, job: Job, say: Callable[[str], None]) -> bool:
        """Take a worker's reply. Gives False if it was an error, and the job has been sent again."""
        if job.refusal:
            return True
        with self._connected():
            try:
                reply = job.future.result()
            except self._dask.KilledWorker:
                return True  # Several workers died under it. Like any trial that is cut short, it counts for nothing.
        if reply.error is None:
            self._roster.succeeded(reply.worker, job.key)
            job.result = reply.value
            return True
        self._roster.failed(reply.worker, job.key, reply.error)
        if (reply.worker, reply.error) not in self._warned and job.key:
            self._warned.add((reply.worker, reply.error))
            say(f"warning: the worker at {reply.worker} cannot measure: {reply.error}; going on with those that can")
        self._place(job, self._roster.safest)
        return False

    def _errors_of(self, workers: Sequence[str]) -> str:
        errors = self._roster.last_errors
        return "; ".join([f"{each}: {errors[each]}" for each in workers if each in errors][:3]) or "see above"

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
        versions = sorted({resource.split()[2] for _, resource, _ in offers if resource.split()[1] == target.name})
        if any(resource == ours for _, resource, _ in offers):
            return f"no worker for {target} has {threads} cores; ask for fewer with --threads"
        if versions:
            theirs = f"the workers for {target} run Tilewright {', '.join(versions)}"
            return f"{theirs}, and this is {ours.split()[2]}; install the same everywhere"
        others = ", ".join(sorted({resource.split()[1] for _, resource, _ in offers})) or "nothing"
        remedy = f"run `tilewright worker {self.address} --target {target}` on such a machine"
        return f"no worker offers {target} (they offer {others}); {remedy}"
