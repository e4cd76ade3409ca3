"""What tests of several folders share."""

import importlib
import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from forked_cli import can_fork, run_forked

from tilewright.backends.registry import space_for
from tilewright.ir.dtypes import F32, F64
from tilewright.ir.matmul import Matmul
from tilewright.ir.spec import parse_spec
from tilewright.schedules.key import Key, Setting
from tilewright.targets.catalog import parse_target
from tilewright.targets.host import host_target
from tilewright.targets.target import Caches

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-P", "-m", "tilewright"]
TUNED = ["matmul:24x40x32", "matmul:9x33x17:const:bias:relu"]
_OLDER = [parse_target(f"x86_64-{name}") for name in ("generic", "sandybridge", "v3")]
RUNNABLE = [host_target(), *filter(host_target().can_run, _OLDER)]


def cli(*arguments, status=0, **options):
    words = list(map(str, arguments))
    if options or not can_fork():
        result = subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=200, **options)
    else:
        result = run_forked(words, timeout=200)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--format", "json").stdout)


def python(script, **options):
    result = subprocess.run(
        [sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=200, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def sql(path, statement, *parameters):
    with closing(sqlite3.connect(path, timeout=60)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def key_of(spec, threads=1, cache="hot", target="host", **goal):
    return Key(parse_spec(spec), Setting.resolve(target, threads, cache, **goal))


def fixed_key(spec, threads=1, target="x86_64-znver3"):
    """A key that is the same on every host."""
    return Key(parse_spec(spec), Setting(parse_target(target), threads))


def fixed_space(spec):
    return space_for(fixed_key(spec))


def random_matmul(rng: random.Random):
    def size():
        return rng.choice([1, rng.randint(2, 20), rng.randint(2, 70), rng.randint(30, 300)])

    def sometimes():
        return rng.random() < 0.35

    depth = rng.randint(512, 1100) if rng.random() < 0.15 else size()
    return Matmul(
        size(),
        size(),
        depth,
        rng.choice([1, 1, 1, 3]),
        sometimes(),
        sometimes(),
        dtype=rng.choice([F32, F32, F64]),
        const=sometimes(),
        bias=sometimes(),
        activation=rng.choice([None, None, None, "relu", "relu", "gelu"]),
    )


def with_tiny_caches(target):
    """On this target even small shapes are offered blocks, packing and prefetch."""
    return replace(target, caches=Caches(256, 16384, 1 << 20))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def optional(package):
    """Imports it. Without it a user's test is skipped, but CI fails."""
    return importlib.import_module(package) if os.environ.get("CI") else pytest.importorskip(package)


def seeds(count):
    """For a test of random cases. The variable SEEDS multiplies their number."""
    return pytest.mark.parametrize("seed", range(count * int(os.environ.get("SEEDS", "1"))))
