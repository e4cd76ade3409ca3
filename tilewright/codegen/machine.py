"""From LLVM IR to machine code."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.ir.forks import hold_across_forks
from tilewright.targets.target import Architecture, CpuTarget

# llvmlite holds this lock around each of its calls into LLVM.
hold_across_forks(llvm.ffi.lib._lock)


def emit_object(sources: Sequence[str], target: CpuTarget, exports: Collection[str] | None = None) -> bytes:
    """Link modules of IR into one object. With `exports`, every other symbol that they define is private."""
    with _optimised(sources, target, exports) as module:
        return bytes(_machine(target.triple, target.architecture).emit_object(module))


def emit_assembly(sources: Sequence[str], target: CpuTarget) -> str:
    with _optimised(sources, target) as module:
        return str(_machine(target.triple, target.architecture).emit_assembly(module))


def emit_llvm(sources: Sequence[str], target: CpuTarget) -> str:
    with _optimised(sources, target) as module:
        return str(module)


def isolate(sources: Sequence[str], target: CpuTarget, renamed: Mapping[str, str]) -> str:
    """Join modules into one whose symbols are private, so that it links with others that use the same names.

    The symbols of `renamed` get their new names, and stay public.
    """
    with _linked(sources, target, exports=renamed) as module:
        for symbol in (*module.functions, *module.global_variables):
            symbol.name = renamed.get(symbol.name, symbol.name)
        return str(module)


@cache
def initialise_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _machine(triple: str, architecture: Architecture) -> Any:
    initialise_llvm()
    features = ",".join(f"+{feature}" for feature in architecture.baseline_features)
    return llvm.Target.from_triple(triple).create_target_machine(
        architecture.baseline_cpu, features, opt=2, reloc="pic", codemodel="small", abiname=architecture.abi
    )


def _linked(sources: Sequence[str], target: CpuTarget, exports: Collection[str] | None) -> Any:
    machine = _machine(target.triple, target.architecture)
    # A context keeps every constant that it has seen, so each compilation gets its own.
    context = llvm.create_context()
    module, *others = (llvm.parse_assembly(source, context) for source in sources)
    for each in (module, *others):
        each.data_layout = str(machine.target_data)
    for other in others:
        module.link_in(other)
    if exports is not None:
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and symbol.name not in exports:
                symbol.linkage = "internal"
    module.verify()
    return module


def _optimised(sources: Sequence[str], target: CpuTarget, exports: Collection[str] | None = None) -> Any:
    module, machine = _linked(sources, target, exports), _machine(target.triple, target.architecture)
    # The generators unroll and vectorise for themselves, so only clean-up is left to do. NewGVN, the only
    # value numbering on offer, fails its own assertions on some nests; instruction selection merges repeats anyway.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)) as builder:
        run_passes(passes, module, builder)
    return module


def run_passes(passes: Any, module: Any, builder: Any) -> None:
    """Run a pass manager once, and free it."""
    passes.run(module, builder)
    # llvmlite's `close` does not free a module pass manager, which holds about 50 KB.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()
