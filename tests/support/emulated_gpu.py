"""Running a GPU kernel's own LLVM IR on this processor, over gpu_runtime.c, gpu_tma.c and gpu_wgmma.c."""

import ctypes
import os
import re
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from gpu_assembly import decode

from tilewright.backends import DeviceError
from tilewright.backends.cpu import HostBuffer
from tilewright.backends.cuda import CudaBackend
from tilewright.backends.truncation import gpu_expectation
from tilewright.backends.verify import Verifier
from tilewright.codegen.machine import emit_object
from tilewright.runtime.buffers import allocate_fenced
from tilewright.runtime.loader import load
from tilewright.targets.host import host_target

ROOT = Path(__file__).parents[2]
_ACCESS = re.compile(r"^(.*\b(?:load|store) .*ptr addrspace\((\d)\) (\S+), align (\d+))$", re.MULTILINE)
_INTRINSIC = re.compile(r'^declare (.+) @"llvm\.(nvvm[\w.]+)"\((.*)\)\s*$', re.MULTILINE)
_KERNEL = re.compile(r'^define ptx_kernel void @"(\w+)"\((.*)\).*$', re.MULTILINE)
_ASSEMBLY = re.compile(r'\bcall (void|\w+|\{[^}]*\}) asm (sideeffect)? *"([^"]*)", "([^"]*)"\s*\((.*)\)')
_MAP_ATTRIBUTES = ("byval([128 x i8])", "align 64", '"nvvm.grid_constant"')


def build_library(sources, path, *flags):
    paths = [Path(__file__).with_name(source) for source in sources]
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", *paths, *flags, "-o", path], check=True)


@cache
def _runtime():
    """The library, and the address of its shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        build_library(["gpu_runtime.c", "gpu_tma.c", "gpu_wgmma.c"], f"{folder}/runtime.so", "-lm")
        library = ctypes.CDLL(f"{folder}/runtime.so", ctypes.RTLD_GLOBAL)
    library.launch.restype, library.allocate_shared.restype = ctypes.c_char_p, ctypes.c_void_p
    if not (shared := library.allocate_shared()):
        raise MemoryError("no address space for the emulator's shared memory")
    return library, shared


def _adapter(name, callee, result, parameters, literals=()):
    """A function that gives the runtime its literals and parameters, each in a slot of 64 bits."""
    values = [*(f"i64 {each}" for each in literals), *parameters]
    body = [f"%given = alloca [{len(values)} x i64]", f"%result = alloca {'i32' if result == 'void' else result}"]
    for at, value in enumerate(values):
        body += [f"%at{at} = getelementptr i64, ptr %given, i64 {at}", f"store {value}, ptr %at{at}"]
    body.append(f"call void @{callee}(ptr %given, ptr %result)")
    body += ["ret void"] if result == "void" else [f"%x = load {result}, ptr %result", f"ret {result} %x"]
    return "\n".join([f'define internal {result} @"{name}"({", ".join(parameters)}) {{', *body, "}"])


def _for_host(source):
    """Every access is checked, intrinsics and assembly call the runtime, and kernels take a table of addresses."""
    callees, instructions, adapters = set(), {}, []

    def checked(match):
        return f"call void @touch(ptr {match[3]}, i64 {match[4]}, i64 {int(match[2] == '3')})\n{match[1]}"

    def intrinsic(match):
        callees.add(callee := match[2].replace(".", "_"))
        return _adapter(match[2], callee, match[1], list(filter(None, match[3].split(", "))))

    def assembly(match):
        result, has_effects, text, constraints, arguments = match.groups()
        if not has_effects and not text.startswith("cvt."):
            raise ValueError(f"LLVM may move or drop assembly with no `sideeffect`: {text}")
        types = tuple(each.split()[0] for each in arguments.split(", ") if each)
        if (key := (result, text, constraints, types)) not in instructions:
            name, literals = decode(text, constraints, types)
            instructions[key] = f"assembly.{len(instructions)}"
            callees.add(callee := f"nvvm_{name}")
            parameters = [f"{each} %x{at}" for at, each in enumerate(types)]
            adapters.append(_adapter(instructions[key], callee, result, parameters, literals))
        return f'call {result} @"{instructions[key]}"({arguments})'

    def kernel(match):
        slots = range(match[2].count("%"))
        body = [f"%at{at} = getelementptr ptr, ptr %table, i64 {at}\n%x{at} = load ptr, ptr %at{at}" for at in slots]
        call = f"call void @{match[1]}.body({', '.join(f'ptr %x{at}' for at in slots)})"
        parameters = ", ".join(f"ptr {each.split()[-1]}" if _is_map(each) else each for each in match[2].split(", "))
        head = f'define internal void @{match[1]}.body({parameters}) "target-features"="{features}"'
        return "\n".join([f"define void @{match[1]}(ptr %table) {{", *body, call, "ret void", "}", head])

    features = ",".join(f"+{each}" for each in host_target().features)
    text = _KERNEL.sub(kernel, _ASSEMBLY.sub(assembly, _INTRINSIC.sub(intrinsic, _ACCESS.sub(checked, source))))
    text = re.sub(r" addrspace\(\d\)", "", text).replace('@"llvm.nvvm', '@"nvvm')
    declarations = ["declare void @touch(ptr, i64, i64)", *(f"declare void @{x}(ptr, ptr)" for x in sorted(callees))]
    return "\n".join([text.replace("nvptx64-nvidia-cuda", host_target().triple), *adapters, *declarations])


def _is_map(parameter):
    """Short of any attribute, a map would be misaligned or copied to local memory, where a load cannot read it."""
    if "byval" in parameter and not all(each in parameter for each in _MAP_ATTRIBUTES):
        raise ValueError(f"a tensor map needs {', '.join(_MAP_ATTRIBUTES)}: {parameter}")
    return "byval" in parameter


def encode_map(address, element_bytes, sizes, strides, box, swizzle):
    """What cuTensorMapEncodeTiled makes, with no interleave, element strides of 1 and zeros outside the tensor.

    `sizes` and `box` count elements, innermost first. `strides` leave the first dimension out. They and `swizzle`,
    which is 0 for none, count bytes.
    """

    def require(holds, rule):
        if not holds:
            raise ValueError(f"a tensor map's {rule}")

    rank, steps = len(sizes), [element_bytes, *strides]
    require(1 <= rank <= 5 and len(box) == len(steps) == rank, "rank must be 1 to 5, in its sizes, strides and box")
    require(element_bytes in (1, 2, 4, 8), "elements must have 1, 2, 4 or 8 bytes")
    require(address % 16 == 0, "address must be a multiple of 16")
    require(all(0 < each <= 2**32 for each in sizes), "sizes must be 1 to 2**32")
    require(all(each % 16 == 0 and each < 2**40 for each in strides), "strides must be multiples of 16 below 2**40")
    require(all(strides[i] >= steps[i] * sizes[i] for i in range(rank - 1)), "strides must span the dimension before")
    require(all(0 < each <= 256 for each in box), "box must have 1 to 256 elements each way")
    require(box[0] * element_bytes % 16 == 0, "box must have rows of a multiple of 16 bytes")
    require(swizzle in (0, 32, 64, 128), "swizzle must be 0, 32, 64 or 128")
    require(not swizzle or box[0] * element_bytes <= swizzle, "box must have rows no wider than its swizzle")
    unused = [1] * (5 - rank)
    fields = address, *sizes, *unused, *steps, *unused, *box, *unused, rank, swizzle, b"TMAP"
    return struct.pack("=Q10q7i4s8x", *fields)  # TensorMap in gpu_tma.c.


class EmulatedModule:
    def __init__(self, source):
        self._runtime, shared = _runtime()
        self._code = emit_object([_for_host(source)], host_target())
        self._function = cache(lambda name: load(self._code, name, {"shared": shared}))
        self._parameters = {name: (each.count("%"), each.count("byval")) for name, each in _KERNEL.findall(source)}

    def launch(self, name, blocks, threads, shared_bytes, addresses, maps=()):
        """The kernel's parameters are the addresses, and then the maps, which come from `encode_map`."""
        if self._parameters[name] != (len(addresses) + len(maps), len(maps)):
            raise DeviceError(f"{name} does not take {len(addresses)} addresses and {len(maps)} tensor maps")
        held = ctypes.create_string_buffer(128 * len(maps) + 63)
        first = ctypes.addressof(held) + -ctypes.addressof(held) % 64
        ctypes.memmove(first, struct.pack("128s" * len(maps), *maps), 128 * len(maps))
        table = np.array([*addresses, *range(first, first + 128 * len(maps), 128)], np.uint64)
        pointers = map(ctypes.c_void_p, (self._function(name).address, table.ctypes.data))
        if fault := self._runtime.launch(*pointers, blocks, threads, shared_bytes):
            raise DeviceError(fault.decode())


def _allocate(nbytes, *, fenced=False):
    """Aligned as a GPU's memory is, and as near to the fence as that allows."""
    return HostBuffer(allocate_fenced(nbytes + -nbytes % 16)[:nbytes])


def emulated_fault(workload, schedule, target, change=lambda source: source, bound=gpu_expectation):
    """What is wrong with a kernel, if anything, once `change` has had its way with the IR."""
    source, artifact = CudaBackend().source(workload, schedule, target)
    module = EmulatedModule(change(str(source)))

    def run(addresses):
        for launch in artifact.launches:
            maps = [
                encode_map(addresses[x.argument] + x.offset, x.element_bytes, x.sizes, x.strides, x.box, x.swizzle)
                for x in launch.maps
            ]
            blocks = min(launch.blocks, 2) if launch.resident else launch.blocks
            module.launch(launch.name, blocks, launch.threads, launch.shared_bytes, addresses, maps)

    return Verifier(workload, SimpleNamespace(allocate=_allocate, expectation=bound)).check(artifact, run)


def stand_in_environment(folder):
    """Build the stand-in for NVIDIA's driver and cuBLAS, and give the environment of a process that loads it."""
    build_library(["stand_in_driver.c"], folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
    for name in ("libcublas.so.13", "libcublasLt.so.13"):
        (folder / name).symlink_to("libcuda.so.1")
    paths = {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": f"{ROOT}:{ROOT / 'tests/support'}"}
    return os.environ | paths | {"TILEWRIGHT_FIRST_USE_CHECK": "off"}
