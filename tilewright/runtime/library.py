"""Loading a library from `codegen/elf/linker.py` out of memory, without LLVM and without a file.

Linux's own loader wants a file of its own for each library, and could not be told where a model's weights lie. Our
linker leaves little to do: every byte has the same offset in the library as in memory, and each relocation stores one
whole address.
"""

import ctypes
import mmap
import struct
from collections.abc import Callable
from functools import cache

from tilewright.codegen.elf.machines import MACHINES
from tilewright.codegen.elf.objects import SHF_ALLOC, SHF_EXECINSTR, SHN_UNDEF, SHT_DYNSYM, Object
from tilewright.ir.errors import TargetError

from .loaded import Loaded


class Library:
    def __init__(self, content: bytes, resolve: Callable[[str], int], keep: object = None) -> None:
        """`resolve` gives the address of each import, and `keep` is whatever owns those addresses."""
        library, self._keep = Object(content, table=SHT_DYNSYM), keep
        self._memory = mmap.mmap(-1, len(content), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._memory[:] = content
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._exports = {each.name: base + each.offset for each in library.symbols if each.section != SHN_UNDEF}
        relative = MACHINES[library.machine].relative
        for relocation in library.dynamic_relocations():
            start = base if relocation.kind == relative else resolve(relocation.symbol.name)
            struct.pack_into("<Q", self._memory, relocation.offset, start + relocation.addend)
        for section in library.sections:
            if section.flags & SHF_ALLOC and section.flags & SHF_EXECINSTR:
                _make_executable(base + section.address, section.size)

    def __getitem__(self, symbol: str) -> Loaded:
        return Loaded(self._exports[symbol], self)


def system_function(name: str) -> int:
    """The address of a function of the C library."""
    try:
        return ctypes.cast(_c_library()[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise TargetError(f"the code calls {name}, which this system's C library lacks") from None


@cache
def _c_library() -> ctypes.CDLL:
    """All that this process has loaded globally. Python itself needs the C library, its maths and its threads."""
    return ctypes.CDLL(None, use_errno=True)


def _make_executable(address: int, nbytes: int) -> None:
    """On ARM, Linux brings the instruction cache up to date when a page first becomes executable."""
    if _c_library().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), mmap.PROT_READ | mmap.PROT_EXEC):
        raise TargetError(f"this system does not let a process make memory executable (errno {ctypes.get_errno()})")
