"""Joining objects into a shared library. What none of them defines comes from the C library at load time.

Imports carry no symbol versions, so glibc gives the oldest form of each function, which every release of it has.
"""

import struct
from collections.abc import Collection, Sequence
from typing import TypeAlias

from tilewright.targets.target import CpuTarget

from .image import DynamicSymbol, Image, Place
from .machines import MACHINES, STUB_BYTES
from .objects import SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE, SHN_UNDEF, STB_GLOBAL, Object, SectionHeader, Symbol

_Referent: TypeAlias = Place | str
"""What a symbol stands for: a place in the library, or the name of an import."""


def can_link(target: CpuTarget) -> bool:
    architectures = [machine.architecture for machine in MACHINES.values()]
    return "linux" in target.triple and target.architecture.name in architectures


def link_library(objects: Sequence[Object], exports: Collection[str], initialiser: str | None = None) -> bytes:
    """Only `exports` can be seen from outside. The function `initialiser` runs when the library is loaded."""
    return _Linker(objects).link(exports, initialiser)


class _Linker:
    def __init__(self, objects: Sequence[Object]) -> None:
        self._machine, self._image = MACHINES[objects[0].machine], Image(objects[0].machine)
        self._sections = {
            (owner, number): self._reserve(owner, section)
            for owner in objects
            for number, section in enumerate(owner.sections)
            if section.flags & SHF_ALLOC
        }
        self._globals = {
            symbol.name: (self._place(owner, symbol.section, symbol.offset), symbol)
            for owner in objects
            for symbol in owner.symbols
            if symbol.is_global and symbol.section != SHN_UNDEF
        }
        self._uses = [
            (self._place(owner, use.section, use.offset), use.kind, self._resolve(owner, use.symbol), use.addend)
            for owner in objects
            for use in owner.relocations()
        ]

    def link(self, exports: Collection[str], initialiser: str | None) -> bytes:
        machine, image = self._machine, self._image
        imports = sorted({referent for _, _, referent, _ in self._uses if isinstance(referent, str)})
        loaded = dict.fromkeys(referent for _, kind, referent, _ in self._uses if kind in machine.indirect)
        slots = {referent: image.reserve(".got", 8, 8) for referent in dict.fromkeys([*imports, *loaded])}
        stubs = {name: image.reserve(".text", STUB_BYTES, STUB_BYTES) for name in imports}

        # The loader fills in every whole address, since only it knows where the library and its imports lie.
        addresses = [(slot, referent, 0) for referent, slot in slots.items()]
        addresses += [(at, referent, addend) for at, kind, referent, addend in self._uses if kind == machine.absolute]
        symbols = [*(DynamicSymbol(name, STB_GLOBAL << 4) for name in imports), *map(self._exported, sorted(exports))]
        image.lay_out(symbols, len(addresses))
        for at, referent, addend in addresses:
            if isinstance(referent, str):
                image.relocate_at_load(image.address(at), machine.absolute, imports.index(referent) + 1, addend)
            else:
                image.relocate_at_load(image.address(at), machine.relative, 0, image.address(referent) + addend)

        for (owner, number), place in self._sections.items():
            image.write(image.address(place), owner.content(owner.sections[number]))
        for name, stub in stubs.items():
            image.write(image.address(stub), machine.stub(image.address(slots[name]), image.address(stub)))
        for at, kind, referent, addend in self._uses:
            if kind in machine.indirect:
                self._patch(at, kind, slots[referent], addend)
            elif kind != machine.absolute:
                self._patch(at, kind, stubs[referent] if isinstance(referent, str) else referent, addend)
        return image.finish(self._globals[initialiser][0] if initialiser else None)

    def _reserve(self, owner: Object, section: SectionHeader) -> Place:
        if owner.name(section) == ".eh_frame":
            return self._image.reserve(".eh_frame", section.size, 4)  # A gap would read as the section's end.
        name = ".text" if section.flags & SHF_EXECINSTR else ".data" if section.flags & SHF_WRITE else ".rodata"
        return self._image.reserve(name, section.size, section.alignment)

    def _place(self, owner: Object, section: int, offset: int) -> Place:
        start = self._sections[owner, section]
        return Place(start.section, start.offset + offset)

    def _resolve(self, owner: Object, symbol: Symbol) -> _Referent:
        if symbol.section != SHN_UNDEF:
            return self._place(owner, symbol.section, symbol.offset)
        return self._globals[symbol.name][0] if symbol.name in self._globals else symbol.name

    def _exported(self, name: str) -> DynamicSymbol:
        place, symbol = self._globals[name]
        return DynamicSymbol(name, symbol.info, place, symbol.size)

    def _patch(self, at: Place, kind: int, target: Place, addend: int) -> None:
        image, address = self._image, self._image.address(at)
        patch = self._machine.indirect.get(kind) or self._machine.direct[kind]
        (word,) = struct.unpack_from("<I", image.content, address)
        image.write(address, struct.pack("<I", patch(word, image.address(target) + addend, address)))
