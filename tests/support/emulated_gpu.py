"""Running a GPU kernel's own LLVM IR on this processor, over gpu_runtime.c."""

import ctypes
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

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


def build_library(source, path, *flags):
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name(source), *flags, "-o", path], check=True)


@cache
def _runtime():
    with tempfile.TemporaryDirectory() as folder:
        build_library("gpu_runtime.c", f"{folder}/runtime.so", "-lm")
        library = ctypes.CDLL(f"{folder}/runtime.so", ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


def _for_host(source):
    """Every access is checked, every intrinsic calls the runtime, and kernels take a table of addresses."""

    def checked(match):
        return f"call void @touch(ptr {match[3]}, i64 {match[4]}, i64 {int(match[2] == '3')})\n{match[1]}"

    def intrinsic(match):
        result, name, parameters = match[1], match[2].replace(".", "_"), list(filter(None, match[3].split(", ")))
        body = ["%given = alloca [12 x i64]", "%result = alloca [4 x i32]"]
        for at, parameter in enumerate(parameters):
            body += [f"%at{at} = getelementptr i64, ptr %given, i64 {at}", f"store {parameter}, ptr %at{at}"]
        body.append(f"call void @{name}(ptr %given, ptr %result)")
        body += ["ret void"] if result == "void" else [f"%x = load {result}, ptr %result", f"ret {result} %x"]
        lines = [
            f"declare void @{name}(ptr, ptr)",
            f'define internal {result} @"{match[2]}"({match[3]}) {{',
            *body,
            "}",
        ]
        return "\n".join(lines)

    def kernel(match):
        slots = range(match[2].count("%"))
        body = [f"%at{at} = getelementptr ptr, ptr %table, i64 {at}\n%x{at} = load ptr, ptr %at{at}" for at in slots]
        call = f"call void @{match[1]}.body({', '.join(f'ptr %x{at}' for at in slots)})"
        head = f'define internal void @{match[1]}.body({match[2]}) "target-features"="{features}"'
        return "\n".join([f"define void @{match[1]}(ptr %table) {{", *body, call, "ret void", "}", head])

    features = ",".join(f"+{each}" for each in host_target().features)
    text = _KERNEL.sub(kernel, _INTRINSIC.sub(intrinsic, _ACCESS.sub(checked, source)))
    text = re.sub(r" addrspace\(\d\)", "", text).replace('@"llvm.nvvm', '@"nvvm')
    return text.replace("nvptx64-nvidia-cuda", host_target().triple) + "\ndeclare void @touch(ptr, i64, i64)"


class EmulatedModule:
    def __init__(self, source):
        self._runtime, self._code = _runtime(), emit_object([_for_host(source)], host_target())
        self._function = cache(lambda name: load(self._code, name))

    def launch(self, name, blocks, threads, shared_bytes, addresses):
        table = np.array(addresses, np.uint64)
        pointers = map(ctypes.c_void_p, (self._function(name).address, table.ctypes.data))
        if fault := self._runtime.launch(*pointers, blocks, threads, shared_bytes):
            raise DeviceError(fault.decode())


def _allocate(nbytes, *, fenced=False):
    """Aligned as a GPU's memory is, and as near to the fence as that allows."""
    return HostBuffer(allocate_fenced(nbytes + -nbytes % 16)[:nbytes])


def emulated_fault(workload, schedule, target, change=lambda source: source, bound=gpu_expectation):
    """What is wrong with a kernel, if anything, once `change` has had its way with the IR."""
    source, artifact = CudaBackend().source(workload, schedule, target)
    module = EmulatedModule(change(source))

    def run(addresses):
        for launch in artifact.launches:
            module.launch(**vars(launch), addresses=addresses)

    return Verifier(workload, SimpleNamespace(allocate=_allocate, expectation=bound)).check(artifact, run)


def stand_in_environment(folder):
    """Build the stand-in for NVIDIA's driver and cuBLAS, and give the environment of a process that loads it."""
    build_library("stand_in_driver.c", folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
    for name in ("libcublas.so.13", "libcublasLt.so.13"):
        (folder / name).symlink_to("libcuda.so.1")
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": f"{ROOT}:{ROOT / 'tests/support'}"}
