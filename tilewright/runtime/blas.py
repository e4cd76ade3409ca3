"""Finding the BLAS libraries that are installed, and setting their threads."""

import ctypes
import ctypes.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
import threadpoolctl

from tilewright.ir.errors import UnsupportedError

# Each library resolves its own symbols first. Otherwise one's `cblas_sgemm` could call another's `sgemm_`.
_ISOLATED = os.RTLD_NOW | os.RTLD_LOCAL | getattr(os, "RTLD_DEEPBIND", 0)


@dataclass(frozen=True)
class Blas:
    name: str
    version: str
    library: ctypes.CDLL
    set_threads: Callable[[int], object]
    spelling: str = "{}"
    """How the library decorates CBLAS's names."""

    def address(self, routine: str, prefix: str = "cblas_") -> int:
        return ctypes.cast(self.library[self.spelling.format(prefix + routine)], ctypes.c_void_p).value or 0


def for_library_calls() -> dict[str, int]:
    """What a kernel with the option `blas` may call. It is the library that NumPy has loaded already."""
    if not (blas := _openblas()):
        raise UnsupportedError("the option blas needs a NumPy that is built on OpenBLAS")
    threads = {name: blas.address(name, "openblas_") for name in ("get_num_threads", "set_num_threads")}
    return threads | {name: blas.address(name) for name in ("sgemm", "dgemm", "sgemv", "dgemv")}


@cache
def installed() -> tuple[Blas, ...]:
    return tuple(blas for find in (_openblas, _blis, _mkl) if (blas := find()))


@cache
def _openblas() -> Blas | None:
    """NumPy's own copy. SciPy may have loaded another."""
    numpy_libraries = str(Path(np.__file__).parent)
    loaded = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
    for controller in sorted(loaded, key=lambda each: not each.filepath.startswith(numpy_libraries)):
        for spelling in ("scipy_{}64_", "scipy_{}", "{}64_", "{}"):
            if hasattr(controller.dynlib, spelling.format("cblas_sgemm")):
                version = f"{controller.version} ({controller.architecture})"
                return Blas("OpenBLAS", version, controller.dynlib, controller.set_num_threads, spelling)
    return None


def _blis() -> Blas | None:
    library = _open(ctypes.util.find_library("blis"), _ISOLATED)
    if library is None or not hasattr(library, "cblas_sgemm"):
        return None
    library.bli_info_get_version_str.restype = library.bli_arch_string.restype = ctypes.c_char_p
    library.bli_thread_set_num_threads.argtypes = [ctypes.c_int64]
    library.bli_init()
    kernels = library.bli_arch_string(library.bli_arch_query_id()).decode()
    version = f"{library.bli_info_get_version_str().decode()} ({kernels})"
    return Blas("BLIS", version, library, library.bli_thread_set_num_threads)


def _mkl() -> Blas | None:
    try:
        candidates = [Path(file.locate()) for file in metadata.files("mkl") or ()]
    except metadata.PackageNotFoundError:
        candidates = list(Path(sys.prefix, "lib").glob("libmkl_rt*"))
    paths = [str(path) for path in candidates if path.name.startswith("libmkl_rt.")]
    library = _open(paths[0] if paths else ctypes.util.find_library("mkl_rt"), os.RTLD_LOCAL)
    if library is None:
        return None
    banner = ctypes.create_string_buffer(256)
    library.MKL_Get_Version_String(banner, len(banner))
    version = banner.value.decode().partition("Version ")[2].split("-")[0].split(" ")[0]
    return Blas("MKL", version, library, library.MKL_Set_Num_Threads)


def _open(path: str | None, mode: int) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(path, mode) if path else None
    except OSError:
        return None
