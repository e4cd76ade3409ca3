"""Turning an export's object into a shared library."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from tilewright.codegen.elf.linker import can_link, link_library
from tilewright.codegen.elf.objects import Object
from tilewright.ir.errors import Error
from tilewright.targets.host import host_target
from tilewright.targets.target import CpuTarget


def shared_library(code: bytes, target: CpuTarget, exports: Collection[str]) -> bytes:
    """Only macOS and the architectures of plug-ins need a linker other than our own."""
    if can_link(target):
        return link_library([Object(code)], exports)
    linker = _system_linker(target)
    # The library must never be unloaded, because its worker threads go on running its code.
    flags = ["-shared", "-pthread", *([] if "apple" in target.triple else ["-Wl,-z,nodelete"])]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "in.o"), Path(folder, "out")
        source.write_bytes(code)
        result = subprocess.run([*linker, *flags, source, "-lm", "-o", library], capture_output=True)
        if result.returncode:
            complaint = result.stderr.decode(errors="replace").strip()[-400:]
            raise Error(f"{linker[0]} could not link for {target}: {complaint}")
        return library.read_bytes()


def _system_linker(target: CpuTarget) -> list[str]:
    usual = "cc" if target.triple == host_target().triple else f"{target.architecture.name}-linux-gnu-gcc"
    command = shlex.split(os.environ.get("CC", "")) or [usual]
    if not shutil.which(command[0]):
        raise Error(
            f"a shared library for {target} needs the linker {command[0]}; install it, set CC, or export an object"
        )
    return command
