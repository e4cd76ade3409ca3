"""NumPy's BLAS, which a kernel with the option `blas` calls."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import threadpoolctl

from tilewright.ir.errors import UnsupportedError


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
    """The addresses of the routines that a kernel with the option `blas` may call."""
    if not (blas := numpy_openblas()):
        raise UnsupportedError("the option blas needs a NumPy that is built on OpenBLAS")
    threads = {name: blas.address(name, "openblas_") for name in ("get_num_threads", "set_num_threads")}
    return threads | {name: blas.address(name) for name in ("sgemm", "dgemm", "sgemv", "dgemv")}


@cache
def numpy_openblas() -> Blas | None:
    """The OpenBLAS that is loaded already. NumPy's own copy is preferred, since SciPy may have loaded another."""
    numpy_libraries = str(Path(np.__file__).parent)
    loaded = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
    for controller in sorted(loaded, key=lambda each: not each.filepath.startswith(numpy_libraries)):
        for spelling in ("scipy_{}64_", "scipy_{}", "{}64_", "{}"):
            if hasattr(controller.dynlib, spelling.format("cblas_sgemm")):
                version = f"{controller.version} ({controller.architecture})"
                return Blas("OpenBLAS", version, controller.dynlib, controller.set_num_threads, spelling)
    return None
