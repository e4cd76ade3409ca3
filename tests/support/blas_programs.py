"""Programs that call BLAS, and databases in which kernels have won or lost their races by decree."""

import os
import platform
import subprocess
from pathlib import Path

import pytest
from helpers import key_of

from tilewright.backends.registry import space_for
from tilewright.blas.races import Conditions, fingerprint_of
from tilewright.database.store import Store
from tilewright.tuner.library_racer import store_race

NETLIB = Path(f"/usr/lib/{platform.machine()}-linux-gnu/blas")
"""Debian's folder for the reference BLAS and its testers."""

PRELUDE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
enum { ROWS = 101, COLUMNS = 102, N = 111, T = 112 };
void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int, double, double *, int);
"""


def netlib(name="libblas.so.3"):
    if not (NETLIB / name).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("libblas-test is not installed")
    return NETLIB / name


def build_c(tool, path, source, *flags):
    path.with_suffix(".c").write_text(PRELUDE + source)
    subprocess.run([tool("cc"), path.with_suffix(".c"), *flags, "-pthread", "-lm", "-ldl", "-o", path], check=True)
    return path


def with_netlib():
    """Flags that link the reference BLAS, whichever one the system prefers."""
    return [netlib(), f"-Wl,-rpath,{NETLIB}"]


def decree(db, specs, library, is_won=True, threads=1, beta="0", scattered=0, target="host"):
    """Store races of the default schedules, so that no test depends on how fast anything is."""
    with Store.for_writing(db) as store:
        for spec in specs:
            key = key_of(str(spec), threads, target=target)
            conditions = Conditions(fingerprint_of(Path(library)), beta, scattered)
            store_race(store, key, space_for(key).default, conditions, [1.0 if is_won else 4.0] * 9, [2.0] * 9)
