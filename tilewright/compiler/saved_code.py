"""The code of a saved model, loaded into this process. This must not import LLVM."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import Error, TargetError
from tilewright.ir.operand import Operand
from tilewright.runtime.buffers import address_of
from tilewright.runtime.library import Library, system_function
from tilewright.runtime.loaded import Loaded, bind_plainly, immortal

from .model_file import Contents

_REMEDY = "compile the model again on this machine, or with a target that this machine can run"


class SavedCode:
    def __init__(self, contents: Contents, origin: str) -> None:
        """`origin` says in messages where the contents came from."""
        self._contents, required = contents, contents.requirements
        if (sys.platform, os.uname().machine) != ("linux", required.architecture):
            raise TargetError(
                f"{origin} holds code for Linux on the processor {required.target}, and this machine runs "
                f"{os.uname().sysname} on {os.uname().machine}; {_REMEDY}"
            )
        self._library, _ = self._load()
        mask = ctypes.CFUNCTYPE(ctypes.c_uint64)(self._library[contents.symbols.missing_features].address)()
        if missing := [feature for bit, feature in enumerate(required.features) if mask >> bit & 1]:
            raise TargetError(
                f"{origin} holds code for {required.target}, and this processor lacks {', '.join(missing)}; {_REMEDY}"
            )

    def bind(self, operands: Sequence[Operand], sizes: Sequence[int]) -> Callable[..., bool]:
        return bind_plainly(self.entry, operands, sizes)

    @property
    def entry(self) -> Loaded:
        return self._library[self._contents.symbols.entry]

    def with_clocks(self) -> tuple[Loaded, Array]:
        library, clocks = self._load()  # Each caller gets clocks of its own.
        return library[self._contents.symbols.timed_entry], clocks

    def contents(self, name: str) -> Contents:
        return self._contents

    def export(self, stem: Path, shared: bool) -> list[Path]:
        raise Error("a saved model holds only machine code, and cannot be exported; compile its source and export that")

    def _load(self) -> tuple[Library, Array]:
        contents, symbols = self._contents, self._contents.symbols
        clocks = np.zeros((len(contents.description.steps) + 1, 2), np.int64)
        arrays = {**contents.constants, symbols.clocks: clocks}

        def resolve(name: str) -> int:
            if name in arrays:
                return address_of(arrays[name])
            if name == symbols.parallel:
                return _pool(contents.pool)[name].address
            if name.startswith(symbols.blas_prefix):
                from tilewright.runtime.blas import for_library_calls

                return for_library_calls()[name.removeprefix(symbols.blas_prefix)]
            return system_function(name)

        return Library(contents.code, resolve, keep=arrays), clocks


@cache
def _pool(library: bytes) -> Library:
    """Models that were saved with the same pool share its threads."""
    return immortal(Library(library, system_function))
