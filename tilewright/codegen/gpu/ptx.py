"""From LLVM IR to PTX, which the driver assembles for the GPU at hand."""

from collections.abc import Sequence
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tilewright.ir.errors import Error
from tilewright.targets.gpus import GpuTarget

from ..machine import initialise_llvm, run_passes


def emit_ptx(sources: Sequence[str], target: GpuTarget) -> str:
    with optimised(sources, target) as module:
        return str(_machine(target).emit_assembly(module))


def optimised(sources: Sequence[str], target: GpuTarget) -> Any:
    """The generators compute each address where it is used, and leave it to LLVM to hoist and share them."""
    machine, context = _machine(target), llvm.create_context()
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
def _machine(target: GpuTarget) -> Any:
    initialise_llvm()
    core = target.core
    features = ",".join(f"+{each}" for each in core.features)
    return llvm.Target.from_triple(core.triple).create_target_machine(core.cpu, features, opt=3, codemodel="small")


def _link_mathematics(module: Any, context: Any) -> None:
    """Functions of the C library, such as `sinf`, are NVIDIA's `__nv_sinf` here."""
    missing = [each for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]
    if not missing:
        return
    kernels = {each.name for each in module.functions if not each.is_declaration}
    library = llvm.parse_bitcode(_libdevice(missing[0].name).read_bytes(), context)
    library.triple, library.data_layout = module.triple, module.data_layout
    for each in missing:
        each.name = f"__nv_{each.name}"
    module.link_in(library)
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name not in kernels and not each.name.startswith("llvm."):
            each.linkage = "internal"


def _libdevice(function: str) -> Path:
    package = util.find_spec("nvidia")
    folders = [*map(Path, package.submodule_search_locations or () if package else ()), Path("/usr/local/cuda")]
    for path in (
        path for folder in folders for under in ("", "*/") for path in folder.glob(f"{under}nvvm/libdevice/*.bc")
    ):
        return path
    raise Error(f"{function} on a GPU needs NVIDIA's libdevice; run `pip install 'tilewright[cuda]'`")
