"""Sources that are kernels in `tilewright.language`: the object itself, or `FILE.py:NAME`."""

import re
import runpy
import sys
from pathlib import Path

from tilewright.ir.custom import Custom
from tilewright.ir.dtypes import F32
from tilewright.ir.errors import SpecError, quote
from tilewright.ir.operand import Operand

from .model_source import Shapes, parse_shape, split_type


def is_kernel(source: object) -> bool:
    if isinstance(source, str):
        return bool(re.fullmatch(r".+\.py:\w+", source))
    return type(source).__name__ == "KernelSource"


def kernel_workload(source: object, inputs: object, shapes: Shapes | None) -> Custom:
    from tilewright.language.definition import KernelSource

    kernel = from_file(source) if isinstance(source, str) else source
    if not isinstance(kernel, KernelSource):
        raise SpecError(f"{quote(source)} is not a function under @tl.kernel")
    operands = []
    for name, given in (shapes or {}).items():
        shape, dtype = split_type(name, given)
        operands.append(Operand(name, parse_shape(name, shape), dtype or F32))
    return kernel.workload(inputs, operands)


def from_file(source: str) -> object:
    """What `FILE.py:NAME` names. The file is run, with its folder on the path as a script's is."""
    from tilewright.language.source import blamed

    file, _, name = source.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise SpecError(f"there is no file {quote(file)}")
    sys.path.insert(0, str(path.parent))
    try:
        return runpy.run_path(str(path)).get(name)
    except Exception as error:
        raise blamed(error, str(path), getattr(error, "lineno", None) or 1) from None
    finally:
        sys.path.remove(str(path.parent))
