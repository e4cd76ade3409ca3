"""A disposable child process that runs one job at a time.

Jobs and results are pickled, over a socket pair that only this process and its own child hold.
"""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_FROM_OUTSIDE = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}

# A BLAS that kept threads spinning after the reference product, or after a library call, would disturb the timing.
_ONE_BLAS_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1")
_ONE_BLAS_THREAD["OPENBLAS_THREAD_TIMEOUT"] = "18"


@dataclass(frozen=True)
class Lost:
    """A job that gave no result."""

    cause: str
    """`error` if it raised, `crash`, `timeout`, or `killed` if someone else ended the process."""
    detail: str


class Worker:
    def __init__(self, environment: dict[str, str] = _ONE_BLAS_THREAD) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # -P keeps the user's own modules off the path, so a package that was found there is named again.
        home = Path(__file__).parents[2]
        start = f"import sys; sys.path += sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, str(theirs.fileno()), str(home)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment,
                process_group=0,  # Ctrl-C is for the parent, which then ends its workers.
            )
        self.connection = Connection(ours.detach())
        self.jobs = 0
        self.deadline = 0.0
        self._limit = 0.0

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def submit(self, seconds: float, job: Callable[..., Any], *arguments: Any) -> None:
        self.jobs += 1
        self._limit, self.deadline = seconds, time.monotonic() + seconds
        with contextlib.suppress(OSError):  # `result` finds out why the process is gone.
            self.connection.send((job, arguments))

    def result(self) -> Any:
        """Wait for the job, until its deadline at most. It gives what the job returned, or a `Lost`."""
        try:
            if self.connection.poll(max(0.0, self.deadline - time.monotonic())):
                return self.connection.recv()
        except (EOFError, OSError):
            return self._post_mortem()
        self.close()
        return Lost("timeout", f"no result within {self._limit:.3g} s")

    def close(self) -> None:
        if not self._log.closed:
            self._process.kill()
            self._process.communicate()
            self.connection.close()
            self._log.close()

    def _post_mortem(self) -> Lost:
        code = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.close()
        ending = f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exit status {code}"
        return Lost("killed" if code in _FROM_OUTSIDE else "crash", ": ".join([ending, *last_words])[:500])


def serve(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_follow_parent, daemon=True).start()
    connection = Connection(descriptor)
    while True:
        job, arguments = connection.recv()
        try:
            result = job(*arguments)
        except Exception as error:
            result = Lost("error", f"{type(error).__name__}: {error}"[:500])
        connection.send(result)


def _follow_parent() -> None:
    """Standard input closes when the parent ends, however it ends. This works even while a kernel hangs."""
    os.read(0, 1)
    os._exit(1)
