"""Finding the native libraries that are installed as peers."""

import ctypes
import ctypes.util
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

from tilewright.runtime.blas import Blas, numpy_openblas

# Each library resolves symbols in itself and its own dependencies first. Otherwise one's `cblas_sgemm` could call
# another's `sgemm_`, or a parallel region could be split between two OpenMP runtimes.
ISOLATED = os.RTLD_NOW | os.RTLD_LOCAL | getattr(os, "RTLD_DEEPBIND", 0)


@cache
def installed_blas() -> tuple[Blas, ...]:
    found = (numpy_openblas(), _blis("BLIS", ctypes.util.find_library("blis")), _aocl(), _mkl())
    return tuple(blas for blas in found if blas)


@cache
def libxsmm() -> ctypes.CDLL | None:
    """Debian has it only as static archives, so a linker makes a shared library of them."""
    if not shutil.which("cc"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/xsmm.so"
        archives = ["-Wl,--whole-archive", "-l:libxsmm.a", "-Wl,--no-whole-archive", "-l:libxsmmnoblas.a"]
        linked = subprocess.run(
            ["cc", "-shared", "-o", path, *archives, "-pthread", "-lm", "-ldl"], capture_output=True
        )
        return None if linked.returncode else ctypes.CDLL(path)


def wheel_file(distribution: str, pattern: str) -> Path | None:
    """A file that pip installed, found without importing anything."""
    try:
        files = metadata.files(distribution) or ()
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if file.match(pattern)), None)


def open_library(path: Path | str | None, mode: int = ISOLATED) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(path), mode) if path else None
    except OSError:
        return None


def _blis(name: str, path: Path | str | None) -> Blas | None:
    library = open_library(path)
    if library is None or not hasattr(library, "cblas_sgemm"):
        return None
    library.bli_info_get_version_str.restype = library.bli_arch_string.restype = ctypes.c_char_p
    library.bli_thread_set_num_threads.argtypes = [ctypes.c_int64]
    library.bli_init()
    number = library.bli_info_get_version_str().decode().removeprefix("AOCL-BLAS ").split()[0]
    kernels = library.bli_arch_string(library.bli_arch_query_id()).decode()
    return Blas(name, f"{number} ({kernels})", library, library.bli_thread_set_num_threads)


def _aocl() -> Blas | None:
    """AMD's BLAS is a fork of BLIS. It cannot find the OpenMP runtime beside it, so that is loaded first."""
    open_library(wheel_file("aoclda", "libomp*"))
    return _blis("AOCL", wheel_file("aoclda", "libblis-mt*"))


def _mkl() -> Blas | None:
    from_conda = next(Path(sys.prefix, "lib").glob("libmkl_rt.*"), None)
    path = wheel_file("mkl", "libmkl_rt.*") or from_conda or ctypes.util.find_library("mkl_rt")
    library = open_library(path, os.RTLD_LOCAL)
    if library is None:
        return None
    banner = ctypes.create_string_buffer(256)
    library.MKL_Get_Version_String(banner, len(banner))
    version = banner.value.decode().partition("Version ")[2].split("-")[0].split(" ")[0]
    return Blas("MKL", version, library, library.MKL_Set_Num_Threads)
