"""Runs a command in a fresh fork of a process that has imported the package. That spares each command two seconds."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tilewright.cli.main import main

_FORKS = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = ["tilewright._compile", "tilewright._tune", "optuna", "pandas", "sklearn.ensemble", "onnx"]
_FORKS.set_forkserver_preload(_SLOW_IMPORTS)
_environment_of_the_test = {}


def remember_the_environment():
    _environment_of_the_test.clear()
    _environment_of_the_test.update(_environment())


def can_fork():
    """A test that has changed a variable needs a new interpreter, which may read it as it starts."""
    return _environment() == _environment_of_the_test


def run_forked(arguments, timeout):
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        child = _FORKS.Process(target=_run, args=(arguments, dict(os.environ), streams))
        child.start()
        child.join(timeout)
        child.kill()
        return subprocess.CompletedProcess(arguments, child.exitcode, *(each.read_text() for each in streams))


def _environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def _run(arguments, environment, streams):
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.environ.update(environment)
    sys.argv = ["tilewright", *arguments]
    main()
