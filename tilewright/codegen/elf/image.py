"""The file of a shared library: where its sections lie, and the tables that Linux's loader and other linkers read.

Every byte has the same offset in the file as in memory, so one number serves as both.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.schedules.layout import round_up

from .machines import MACHINES
from .objects import (
    FILE_HEADER,
    RELOCATION,
    SECTION_HEADER,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHF_WRITE,
    SHT_DYNAMIC,
    SHT_DYNSYM,
    SHT_HASH,
    SHT_PROGBITS,
    SHT_RELA,
    SHT_STRTAB,
    SYMBOL,
    SectionHeader,
)

NEEDED = ("libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2")
"""Since version 2.34, glibc keeps the last two only as empty shells."""

_PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
_DYNAMIC_ENTRY = struct.Struct("<QQ")
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_EH_FRAME, _PT_GNU_STACK = 1, 2, 0x6474E550, 0x6474E551
_EXECUTE, _WRITE, _READ = 1, 2, 4
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_RELAENT = 1, 4, 5, 6, 7, 8, 9
_DT_STRSZ, _DT_SYMENT, _DT_INIT, _DT_FLAGS_1 = 10, 11, 12, 0x6FFFFFFB
_NEVER_UNLOAD = 8
_MOST_DYNAMIC_ENTRIES = 16

# Each segment's permissions and sections. The constants come last, so that however large they are, they do not
# come between the code and its other data.
_SEGMENTS = (
    (_READ, (".hash", ".dynsym", ".dynstr", ".rela.dyn", ".eh_frame_hdr", ".eh_frame")),
    (_READ | _EXECUTE, (".text",)),
    (_READ | _WRITE, (".dynamic", ".got", ".data")),
    (_READ, (".rodata",)),
)
_SECTIONS = ["", *(name for _, names in _SEGMENTS for name in names), ".shstrtab"]
_PROGRAM_HEADERS = len(_SEGMENTS) + 3
_TABLES = {
    ".hash": SectionHeader(type=SHT_HASH, link=_SECTIONS.index(".dynsym"), entry_size=4),
    ".dynsym": SectionHeader(type=SHT_DYNSYM, link=_SECTIONS.index(".dynstr"), info=1, entry_size=SYMBOL.size),
    ".dynstr": SectionHeader(type=SHT_STRTAB),
    ".rela.dyn": SectionHeader(type=SHT_RELA, link=_SECTIONS.index(".dynsym"), entry_size=RELOCATION.size),
    ".dynamic": SectionHeader(type=SHT_DYNAMIC, link=_SECTIONS.index(".dynstr"), entry_size=_DYNAMIC_ENTRY.size),
}


class Place(NamedTuple):
    section: str
    offset: int


class DynamicSymbol(NamedTuple):
    """One with no place is imported."""

    name: str
    info: int
    place: Place | None = None
    size: int = 0


class Image:
    """First `reserve` room for everything, then `lay_out`, then `write` the contents, and then `finish`."""

    def __init__(self, machine: int) -> None:
        self._machine = machine
        self._sizes = dict.fromkeys(_SECTIONS[1:-1], 0)
        self._alignments = dict.fromkeys(self._sizes, 8)
        self._starts: dict[str, int] = {}
        self._symbols: Sequence[DynamicSymbol] = ()
        self._relocations: list[bytes] = []
        self.content = bytearray()

    def reserve(self, section: str, nbytes: int, alignment: int) -> Place:
        offset = round_up(self._sizes[section], max(alignment, 1))
        self._sizes[section] = offset + nbytes
        self._alignments[section] = max(self._alignments[section], alignment)
        return Place(section, offset)

    def lay_out(self, symbols: Sequence[DynamicSymbol], relocations: int) -> None:
        self._symbols = symbols
        self.reserve(".eh_frame", 4, 4)  # A record of length zero ends the section.
        self._sizes |= {
            ".hash": 4 * (2 + 2 * (len(symbols) + 1)),
            ".dynsym": SYMBOL.size * (len(symbols) + 1),
            ".dynstr": len(self._strings()[0]),
            ".rela.dyn": RELOCATION.size * relocations,
            ".eh_frame_hdr": 8,
            ".dynamic": _DYNAMIC_ENTRY.size * _MOST_DYNAMIC_ENTRIES,
        }
        end = FILE_HEADER.size + _PROGRAM_HEADERS * _PROGRAM_HEADER.size
        for number, (_, sections) in enumerate(_SEGMENTS):
            end = round_up(end, MACHINES[self._machine].page_bytes) if number else end
            for section in sections:
                self._starts[section] = round_up(end, self._alignments[section])
                self._sizes[section] = self._sizes[section] or 8 * (section == sections[0])  # No segment is empty.
                end = self._starts[section] + self._sizes[section]
        self.content = bytearray(end)

    def address(self, place: Place) -> int:
        return self._starts[place.section] + place.offset

    def write(self, address: int, data: bytes | memoryview) -> None:
        self.content[address : address + len(data)] = data

    def relocate_at_load(self, address: int, kind: int, symbol: int, addend: int) -> None:
        """`symbol` counts the dynamic symbols from 1, and is 0 for none."""
        self._relocations.append(RELOCATION.pack(address, symbol << 32 | kind, addend))

    def finish(self, initialiser: Place | None) -> bytes:
        strings, offsets = self._strings()
        tables = {
            ".hash": self._hash_table(),
            ".dynsym": self._symbol_table(offsets),
            ".dynstr": strings,
            ".rela.dyn": b"".join(self._relocations),
            ".eh_frame_hdr": self._unwinding_header(),
            ".dynamic": self._dynamic_table(offsets, initialiser),
        }
        for section, table in tables.items():
            self.write(self._starts[section], table)
        section_headers = self._append_section_headers()
        identity, shared_object = b"\x7fELF\x02\x01\x01", 3
        header = FILE_HEADER.pack(
            *(identity, shared_object, self._machine, 1, 0, FILE_HEADER.size, section_headers, 0, FILE_HEADER.size),
            *(_PROGRAM_HEADER.size, _PROGRAM_HEADERS, SECTION_HEADER.size, len(_SECTIONS), len(_SECTIONS) - 1),
        )
        self.write(0, header + self._program_headers())
        return bytes(self.content)

    def _strings(self) -> tuple[bytes, Mapping[str, int]]:
        return _string_table([*NEEDED, *(symbol.name for symbol in self._symbols)])

    def _symbol_table(self, name_offsets: Mapping[str, int]) -> bytes:
        entries = [bytes(SYMBOL.size)]
        for name, info, place, size in self._symbols:
            section, address = (_SECTIONS.index(place.section), self.address(place)) if place else (0, 0)
            entries.append(SYMBOL.pack(name_offsets[name], info, 0, section, address, size))
        return b"".join(entries)

    def _hash_table(self) -> bytes:
        count = len(self._symbols) + 1
        buckets, chains = [0] * count, [0] * count
        for number, symbol in enumerate(self._symbols, 1):
            bucket = _hash(symbol.name) % count
            chains[number], buckets[bucket] = buckets[bucket], number
        return struct.pack(f"<{2 + 2 * count}I", count, count, *buckets, *chains)

    def _unwinding_header(self) -> bytes:
        """It only points to the frames' descriptions. With no index, an unwinder goes through them in order."""
        version, relative_to_itself, omitted = 1, 0x1B, 0xFF
        distance = self._starts[".eh_frame"] - (self._starts[".eh_frame_hdr"] + 4)
        return struct.pack("<4Bi", version, relative_to_itself, omitted, omitted, distance)

    def _dynamic_table(self, name_offsets: Mapping[str, int], initialiser: Place | None) -> bytes:
        entries = [
            *((_DT_NEEDED, name_offsets[name]) for name in NEEDED),
            (_DT_HASH, self._starts[".hash"]),
            (_DT_SYMTAB, self._starts[".dynsym"]),
            (_DT_SYMENT, SYMBOL.size),
            (_DT_STRTAB, self._starts[".dynstr"]),
            (_DT_STRSZ, self._sizes[".dynstr"]),
            (_DT_RELA, self._starts[".rela.dyn"]),
            (_DT_RELASZ, self._sizes[".rela.dyn"]),
            (_DT_RELAENT, RELOCATION.size),
            (_DT_FLAGS_1, _NEVER_UNLOAD),  # Worker threads go on running the library's code.
            *([(_DT_INIT, self.address(initialiser))] if initialiser else []),
        ]
        return b"".join(_DYNAMIC_ENTRY.pack(*entry) for entry in entries)

    def _program_headers(self) -> bytes:
        def header(kind: int, permissions: int, start: int, last_section: str, alignment: int) -> bytes:
            size = self._starts[last_section] + self._sizes[last_section] - start
            return _PROGRAM_HEADER.pack(kind, permissions, start, start, start, size, size, alignment)

        page = MACHINES[self._machine].page_bytes
        headers = [
            header(_PT_LOAD, permissions, self._starts[sections[0]] if number else 0, sections[-1], page)
            for number, (permissions, sections) in enumerate(_SEGMENTS)
        ]
        headers.append(header(_PT_DYNAMIC, _READ | _WRITE, self._starts[".dynamic"], ".dynamic", 8))
        headers.append(header(_PT_GNU_EH_FRAME, _READ, self._starts[".eh_frame_hdr"], ".eh_frame_hdr", 4))
        headers.append(_PROGRAM_HEADER.pack(_PT_GNU_STACK, _READ | _WRITE, 0, 0, 0, 0, 0, 16))
        return b"".join(headers)

    def _append_section_headers(self) -> int:
        """The loader ignores them, but a linker finds the library's symbols through them. Gives where they begin."""
        names, name_offsets = _string_table(_SECTIONS[1:])
        headers = [SectionHeader()]
        for permissions, sections in _SEGMENTS:
            flags = SHF_ALLOC | SHF_WRITE * bool(permissions & _WRITE) | SHF_EXECINSTR * bool(permissions & _EXECUTE)
            for section in sections:
                start = self._starts[section]
                header = _TABLES.get(section, SectionHeader(type=SHT_PROGBITS))
                header = header._replace(name=name_offsets[section], flags=flags, address=start, offset=start)
                headers.append(header._replace(size=self._sizes[section], alignment=self._alignments[section]))
        headers.append(SectionHeader(name_offsets[".shstrtab"], SHT_STRTAB, offset=len(self.content), size=len(names)))
        self.content += names
        self.content += bytes(-len(self.content) % 8)
        start = len(self.content)
        self.content += b"".join(SECTION_HEADER.pack(*header) for header in headers)
        return start


def _string_table(names: Sequence[str]) -> tuple[bytes, Mapping[str, int]]:
    table, offsets = bytearray(1), {}
    for name in names:
        offsets[name] = len(table)
        table += name.encode() + b"\0"
    return bytes(table), offsets


def _hash(name: str) -> int:
    """The hash function of the System V ABI."""
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ (value & 0xF0000000) >> 24) & 0x0FFFFFFF
    return value
