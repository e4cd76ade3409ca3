"""From LLVM IR to PTX, which the driver assembles for the GPU at hand."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tilewright.ir.errors import Error
from tilewright.targets.target import CpuTarget

from ..machine import initialise_llvm, run_passes


def emit_ptx(sources: Sequence[str], core: CpuTarget) -> str:
    with optimised(sources, core) as module:
        return str(_machine(core).emit_assembly(module))


def optimised(sources: Sequence[str], core: CpuTarget) -> Any:
    """Link and optimise modules. The generators compute each address where it is used, and rely on this to hoist it."""
    machine = _machine(core)
    context = llvm.create_context()
    module, *others = (llvm.parse_assembly(source, context) for source in sources)
    for each in (module, *others):
        each.data_layout = str(machine.target_data)
    for other in others:
        module.link_in(other)
    _link_mathematics(module, context)
    module.verify()
    options = llvm.create_pipeline_tuning_options(2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    with llvm.create_pass_builder(machine, options) as builder:
        run_passes(builder.getModulePassManager(), module, builder)
    return module


@cache
def _machine(core: CpuTarget) -> Any:
    initialise_llvm()
    features = ",".join(f"+{each}" for each in core.features)
    return llvm.Target.from_triple(core.triple).create_target_machine(core.cpu, features, opt=3, codemodel="small")


def _link_mathematics(module: Any, context: Any) -> None:
    """Link in the functions of the C library that the module calls. NVIDIA's `sinf` is named `__nv_sinf`."""
    missing = [each for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]
    if not missing:
        return
    kernels = {each.name for each in module.functions if not each.is_declaration}
    libdevice = find_libdevice()
    if not libdevice:
        raise Error(
            f"{missing[0].name} on a GPU needs NVIDIA's libdevice; "
            "set CUDA_HOME to a CUDA toolkit, or run `pip install 'tilewright[cuda]'`"
        )
    library = llvm.parse_bitcode(libdevice.read_bytes(), context)
    library.triple, library.data_layout = module.triple, module.data_layout
    for each in missing:
        each.name = f"__nv_{each.name}"
    module.link_in(library)
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name not in kernels and not each.name.startswith("llvm."):
            each.linkage = "internal"


def find_libdevice() -> Path | None:
    """Find NVIDIA's library of mathematical functions in the first CUDA toolkit that has it."""
    found = (path for toolkit in _toolkits() for path in sorted(toolkit.glob("nvvm/libdevice/libdevice.*.bc")))
    return next(found, None)


def _toolkits() -> Iterator[Path]:
    """Yield the possible CUDA toolkits: the one that the user names, pip's and conda's, then the system's."""
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name))
    if package := util.find_spec("nvidia"):
        for folder in map(Path, package.submodule_search_locations or ()):
            yield from (folder, *sorted(folder.iterdir()))
    yield Path(sys.prefix)
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield from map(Path, ("/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda"))
