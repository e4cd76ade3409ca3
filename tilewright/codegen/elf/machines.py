"""What linking has to know of each architecture. The numbers and formulas are those of its ELF supplement."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Patch: TypeAlias = Callable[[int, int, int], int]
"""Gives a 32-bit word's new value from its old one, the address that it refers to, and its own address."""

STUB_BYTES = 16


@dataclass(frozen=True)
class Machine:
    architecture: str
    page_bytes: int
    """The largest page that its Linux kernels use."""
    absolute: int
    """The relocation that stores a symbol's whole address. The loader applies it."""
    relative: int
    """The relocation with which the loader adds the library's base to an address."""
    direct: Mapping[int, Patch]
    """The relocations that refer to a symbol itself."""
    indirect: Mapping[int, Patch]
    """Those that refer to the slot of the global offset table that holds a symbol's address."""
    stub: Callable[[int, int], bytes]
    """Code that jumps to the address in a slot, given the slot's address and the code's."""


def _signed(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise OverflowError(f"an offset of {value} does not fit in {bits} bits")
    return value % (1 << bits)


def _distance(_: int, target: int, place: int) -> int:
    return _signed(target - place, 32)


def _branch(word: int, target: int, place: int) -> int:
    return word | _signed(target - place >> 2, 26)


def _page(word: int, target: int, place: int) -> int:
    """`adrp` keeps the two lowest bits of its distance in pages apart from the others."""
    pages = _signed((target >> 12) - (place >> 12), 21)
    return word | (pages & 3) << 29 | pages >> 2 << 5


def _within_page(access_bytes: int) -> Patch:
    return lambda word, target, _: word | (target & 0xFFF) // access_bytes << 10


def _x86_stub(slot: int, place: int) -> bytes:
    jump_through_rip = b"\xff\x25"
    return jump_through_rip + struct.pack("<i", slot - (place + 6))


def _aarch64_stub(slot: int, place: int) -> bytes:
    adrp_x16, ldr_x16, br_x16 = 0x90000010, 0xF9400210, 0xD61F0200
    return struct.pack("<3I", _page(adrp_x16, slot, place), _within_page(8)(ldr_x16, slot, place), br_x16)


MACHINES: Mapping[int, Machine] = {
    62: Machine(
        "x86_64",
        page_bytes=1 << 12,
        absolute=1,
        relative=8,
        direct={2: _distance, 4: _distance},  # PC32 and PLT32
        indirect={9: _distance, 41: _distance, 42: _distance},  # GOTPCREL and its two relaxable forms
        stub=_x86_stub,
    ),
    183: Machine(
        "aarch64",
        page_bytes=1 << 16,
        absolute=257,
        relative=1027,
        direct={
            261: _distance,  # PREL32
            275: _page,  # ADR_PREL_PG_HI21
            277: _within_page(1),  # ADD_ABS_LO12_NC
            278: _within_page(1),  # LDST8_ABS_LO12_NC, and below it for wider accesses
            284: _within_page(2),
            285: _within_page(4),
            286: _within_page(8),
            299: _within_page(16),
            282: _branch,  # JUMP26
            283: _branch,  # CALL26
        },
        indirect={311: _page, 312: _within_page(8)},  # ADR_GOT_PAGE and LD64_GOT_LO12_NC
        stub=_aarch64_stub,
    ),
}
"""By the number in an object's header."""
