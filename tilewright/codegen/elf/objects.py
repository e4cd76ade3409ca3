"""Reading a relocatable object, or a shared library, in the 64-bit, little-endian ELF format."""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QQq")

SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_HASH, SHT_DYNAMIC, SHT_NOBITS, SHT_DYNSYM = 1, 2, 3, 4, 5, 6, 8, 11
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
STB_LOCAL, STB_GLOBAL = 0, 1
SHN_UNDEF = 0


class SectionHeader(NamedTuple):
    name: int = 0
    type: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 0
    entry_size: int = 0


class Symbol(NamedTuple):
    name: str
    info: int
    section: int
    offset: int
    size: int

    @property
    def is_global(self) -> bool:
        return self.info >> 4 != STB_LOCAL


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


class Object:
    """`renamed` gives some symbols other names, so that kernels with the same entry point link side by side.

    `table` is the type of the section that lists the symbols, which in a shared library is `SHT_DYNSYM`.
    """

    def __init__(self, code: bytes, renamed: Mapping[str, str] | None = None, table: int = SHT_SYMTAB) -> None:
        self._code = code
        _, _, self.machine, *_, start, _, _, _, _, _, count, self._names = FILE_HEADER.unpack_from(code)
        headers = code[start : start + count * SECTION_HEADER.size]
        self.sections = [SectionHeader(*fields) for fields in SECTION_HEADER.iter_unpack(headers)]
        listed = next(section for section in self.sections if section.type == table)
        self.symbols = []
        for name_offset, info, _, section, offset, size in SYMBOL.iter_unpack(self.content(listed)):
            name = self._string(listed.link, name_offset)
            self.symbols.append(Symbol((renamed or {}).get(name, name), info, section, offset, size))

    def name(self, section: SectionHeader) -> str:
        return self._string(self._names, section.name)

    def content(self, section: SectionHeader) -> memoryview:
        if section.type == SHT_NOBITS:
            return memoryview(bytes(section.size))
        return memoryview(self._code)[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[Relocation]:
        """Those of the sections that are loaded."""
        for table in self.sections:
            if table.type == SHT_RELA and self.sections[table.info].flags & SHF_ALLOC:
                yield from self._relocations_in(table)

    def dynamic_relocations(self) -> Iterator[Relocation]:
        """Those that a shared library leaves to its loader. Their offsets count from the library's start."""
        for table in self.sections:
            if table.type == SHT_RELA and table.flags & SHF_ALLOC:
                yield from self._relocations_in(table)

    def _relocations_in(self, table: SectionHeader) -> Iterator[Relocation]:
        for offset, info, addend in RELOCATION.iter_unpack(self.content(table)):
            yield Relocation(table.info, offset, info & 0xFFFFFFFF, self.symbols[info >> 32], addend)

    def _string(self, table: int, offset: int) -> str:
        start = self.sections[table].offset + offset
        return self._code[start : self._code.index(0, start)].decode()
