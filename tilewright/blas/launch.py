"""Starting a program with an interposer in it, so that neither the program nor its caller can tell."""

import contextlib
import ctypes
import errno
import hashlib
import os
import resource
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NoReturn, TypeVar

from tilewright.compiler.cache import SUFFIX, cache_folder
from tilewright.database.files import PathLike, output_path
from tilewright.ir.errors import Error, quote
from tilewright.ir.files import write_file

T = TypeVar("T")

THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGSTOP}
_RELAYED = signal.valid_signals() - _STOPS - {signal.SIGKILL}
_FROM_THE_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


class Launcher:
    """Runs a program as a plain child. Its status is negative if a signal ended it, as `subprocess` has it."""

    def environment(self) -> dict[str, str]:
        return dict(os.environ)

    def run(self, command: Sequence[str], environment: Mapping[str, str], is_last_step: bool = False) -> int:
        return _start(command, lambda words: subprocess.call(words, env=environment))


class StandIn(Launcher):
    """Runs a program for the command line, where this process stands in for it.

    This process must have no other threads, which might take the signals that it waits for.
    """

    def environment(self) -> dict[str, str]:
        """As it was given to us. Python and some libraries have set variables since."""
        entries = map(os.fsdecode, Path("/proc/self/environ").read_bytes().split(b"\0"))
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)

    def run(self, command: Sequence[str], environment: Mapping[str, str], is_last_step: bool = False) -> int:
        """If nothing is left to do afterwards, this process becomes the program."""
        if is_last_step:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            _start(command, lambda words: os.execvpe(words[0], words, environment))
        mask, libc = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED), ctypes.CDLL(None)

        def in_the_child() -> None:
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # The one signal that cannot be relayed.
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        child = _start(command, partial(subprocess.Popen, env=environment, close_fds=False, preexec_fn=in_the_child))
        while child.poll() is None:
            arrived = signal.sigwaitinfo(_RELAYED)
            if _is_for_the_program(arrived, child.pid):
                child.send_signal(arrived.si_signo)
        return child.returncode


def _is_for_the_program(arrived: signal.struct_siginfo, program: int) -> bool:
    """What a terminal sends goes to the whole process group, so the program has it already.

    The exception is a hang-up, which at first goes only to the leader of the session.
    """
    sent_to_groups = [signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH]
    if os.getsid(0) != os.getpid():
        sent_to_groups.append(signal.SIGHUP)
    is_from_the_terminal = arrived.si_code == _FROM_THE_KERNEL and arrived.si_signo in sent_to_groups
    return not is_from_the_terminal and arrived.si_pid != program and arrived.si_signo != signal.SIGCHLD


def end_as(status: int) -> NoReturn:
    """End this process as the program ended, which for a negative status is by that signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the program's.
        with contextlib.suppress(OSError):  # SIGKILL has no other action.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    raise SystemExit(status if status >= 0 else 128 - status)


@dataclass(frozen=True)
class Preload:
    library: Path
    scratch: Path

    @property
    def outlives_us(self) -> bool:
        return self.scratch not in self.library.parents

    def added_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Ours goes first, so that a BLAS that the user preloads is behind it."""
        return {**environment, "LD_PRELOAD": f"{self.library}:{environment.get('LD_PRELOAD', '')}".rstrip(":")}

    def shared_file(self, nbytes: int) -> Path:
        """A file of zeros. Its room is taken now, since a full disk would later kill the program that maps it."""
        path = self.scratch / "shared"
        try:
            with path.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, nbytes)
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}; set TMPDIR to another folder") from None
        return path


@contextlib.contextmanager
def preloadable(code: bytes) -> Iterator[Preload]:
    """The library goes in the cache if it can, where it stays for children that outlive the program."""
    name = f"tilewright-{hashlib.sha256(code).hexdigest()[:32]}.so{SUFFIX}"
    with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
        for folder in filter(None, (cache_folder(), Path(scratch))):
            path = folder.absolute() / name
            # The loader splits its list at these characters.
            if not set(str(path)) & set(" :\t\n") and _is_loadable_once_written(path, code):
                yield Preload(path, Path(scratch))
                return
    raise Error(
        "found no folder from which to load a library; set TMPDIR to one that allows programs and has no spaces"
    )


def _is_loadable_once_written(path: Path, code: bytes) -> bool:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_file(path, code)
        return not os.statvfs(path).f_flag & os.ST_NOEXEC
    except (Error, OSError):
        return False


def _start(command: Sequence[str], start: Callable[[list[str]], T]) -> T:
    """A script with no #! line goes to the shell, as it does under `env`."""
    try:
        try:
            return start(list(command))
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return start(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]])
    except OSError as error:
        raise Error(f"cannot run {quote(command[0], 300)}: {error.strerror}") from None


def command_words(command: Sequence[PathLike]) -> list[str]:
    is_list = isinstance(command, Sequence) and not isinstance(command, str | bytes)
    if not is_list or not command or not all(isinstance(word, str | os.PathLike) for word in command):
        raise Error('give the program and its arguments as a list, such as ["python", "fit.py"]')
    return [os.fspath(word) for word in command]


def writable_path(given: PathLike) -> Path:
    """A mistake in the path must show before the program has run for hours."""
    path = output_path(given).absolute()
    folder = next(each for each in path.parents if each.exists())
    is_special = path.exists() and not path.is_file()
    if path.is_dir() or not folder.is_dir() or not os.access(path if is_special else folder, os.W_OK):
        raise Error(f"cannot write {given}; give the name of a file in a folder that you may write to")
    return path


@cache
def source_digest() -> str:
    """The cache tells generators apart by their source, and this package is one too."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
