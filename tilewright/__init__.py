"""Tilewright: an autotuning tensor compiler.

    import tilewright as tw

    tw.tune("matmul:128x768x768", db="tuning.db")
    kernel = tw.compile("matmul:128x768x768", db="tuning.db")
    c = kernel(a, b)

Names load on first use, so that deploying never imports what only tuning needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright.ir import forks as _forks  # noqa: F401  It registers its fork handlers before any lazy import begins.

if TYPE_CHECKING:
    from tilewright.compiler.kernel import Kernel
    from tilewright.compiler.loading import load
    from tilewright.compiler.model import Model
    from tilewright.frontends.tracing.function import take
    from tilewright.ir.errors import Error

    from ._compile import DynamicModel, compile
    from ._database import Database
    from ._export import export
    from ._jit import jit
    from ._programs import record, run
    from ._tune import tune

__version__ = "0.1.0"
__all__ = [
    "Database",
    "DynamicModel",
    "Error",
    "Kernel",
    "Model",
    "compile",
    "export",
    "jit",
    "load",
    "record",
    "run",
    "take",
    "tune",
]

_HOMES = {
    "Database": "._database",
    "DynamicModel": "._compile",
    "Error": ".ir.errors",
    "Kernel": ".compiler.kernel",
    "Model": ".compiler.model",
    "compile": "._compile",
    "export": "._export",
    "jit": "._jit",
    "load": ".compiler.loading",
    "record": "._programs",
    "run": "._programs",
    "take": ".frontends.tracing.function",
    "tune": "._tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
