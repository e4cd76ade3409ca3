"""Keeping Tilewright usable in a child that is forked while other threads are inside it.

A child has only the thread that forked, so a lock that another thread held stays locked for ever. There are two
remedies. Where the lock guards state that is whole between any two statements, the child just frees it. Where it
guards native code or a half-imported module, the fork waits until the other thread has finished.
"""

import _imp
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

MAX_WAIT_SECONDS = 30
"""A fork goes ahead after this time, in case the thread that it waits for is itself waiting for the fork."""

_POLL_SECONDS = 0.002

_freed_in_child: "weakref.WeakSet[Any]" = weakref.WeakSet()
_held_across_forks: list[AbstractContextManager[Any]] = []
_this_fork = threading.local()


def fork_safe_lock() -> AbstractContextManager[Any]:
    """A re-entrant lock that a forked child finds free. What it guards must be usable if the holder just stops."""
    lock = threading.RLock()
    _freed_in_child.add(lock)
    return lock


def hold_across_forks(lock: AbstractContextManager[Any]) -> None:
    """Make every fork wait for this re-entrant lock. Its holders must take no other lock, or they could deadlock."""
    _held_across_forks.append(lock)


def _before_fork() -> None:
    """Return with the locks held, at a moment when no other thread is in the middle of what it must finish."""
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while True:
        _this_fork.held = ExitStack()
        # Under Python's import lock, no import can begin between the look at the other threads and the fork.
        _imp.acquire_lock()
        _this_fork.held.callback(_imp.release_lock)
        for lock in _held_across_forks:
            _this_fork.held.enter_context(lock)
        stacks = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        _this_fork.had_other_threads = bool(stacks)
        if not any(map(_must_finish, stacks)) or time.monotonic() > deadline:
            return
        _this_fork.held.close()
        time.sleep(_POLL_SECONDS)


def _must_finish(innermost: FrameType) -> bool:
    """Whether a thread may be holding one of SQLite's mutexes, or the lock of a module that Tilewright needs."""
    frames = list(_callers(innermost))
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if modules[0].startswith("tilewright.database"):
        return True
    # The outermost of our frames matters: any import below it is for us, and one just above it is of us.
    outermost = max((depth for depth, module in enumerate(modules) if _is_ours(module)), default=None)
    if outermost is None:
        return False
    return any("importlib._bootstrap" in frame.f_code.co_filename for frame in frames[: outermost + 2])


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "tilewright"


def _after_fork_in_parent() -> None:
    _this_fork.held.close()


def _after_fork_in_child() -> None:
    _this_fork.held.close()
    if not _this_fork.had_other_threads:
        return
    for lock in (*_freed_in_child, *_locks_of_cached_properties()):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


def _locks_of_cached_properties() -> Iterator[Any]:
    """Before Python 3.12, a `cached_property` has one lock for all instances of its class."""
    modules = [module for name, module in sys.modules.items() if _is_ours(name) and module]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for owner in classes:
        for member in vars(owner).values():
            if isinstance(member, functools.cached_property) and hasattr(member, "lock"):
                yield member.lock


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
