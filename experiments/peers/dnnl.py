"""Finding oneDNN, and calling its C interface. The constants are those of `dnnl_types.h` in version 3."""

import ctypes
import ctypes.util
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import Error

from .libraries import open_library, wheel_file

_SONAME = "libdnnl.so.3"
_OPENMP_RUNTIME = 2
_CPU_ENGINE, _IN_ORDER_STREAM, _ANY_FORMAT = 1, 1, 1
_UNIMPLEMENTED = 3
_QUERY_IMPLEMENTATION, _QUERY_ARGUMENT = 8, 255
_DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6, "float64": 7}
"""By NumPy's names."""


class Slot(IntEnum):
    """The place of an argument in a call."""

    SOURCE = 1
    RESULT = 17
    WEIGHTS = 33
    BIAS = 41
    SCALE = 51
    SHIFT = 52
    # The operand of the first post-op. Its number changed within version 3.
    OLD_ADDEND = 16384 | 2
    ADDEND = 32768 | 2


class UnimplementedError(Error):
    """oneDNN has no fast code for these types, sizes and layouts on this processor."""


class Handle:
    """An object of the library, which is destroyed along with this one. ctypes passes it as its address."""

    def __init__(self, address: ctypes.c_void_p, destroy: Any) -> None:
        self._as_parameter_, self.address = address, address.value or 0
        weakref.finalize(self, destroy, address).atexit = False


class _Version(ctypes.Structure):
    _fields_ = (
        *((part, ctypes.c_int) for part in ("major", "minor", "patch")),
        ("hash", ctypes.c_char_p),
        ("cpu_runtime", ctypes.c_uint),
    )


class _Argument(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("memory", ctypes.c_void_p))


class Dnnl:
    """The library, with one engine and one stream. In a build for OpenMP, a call returns when its work is done.

    A *layout* is what oneDNN calls a memory descriptor, and a *plan* is its primitive descriptor.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.version = ".".join(map(str, _version_number(library)))
        library.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
        library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
        self.engine = self.create("engine", "engine_create", _CPU_ENGINE, ctypes.c_size_t(0))
        self.stream = self.create("stream", "stream_create", self.engine, _IN_ORDER_STREAM)

    def set_threads(self, threads: int) -> None:
        """This reaches the OpenMP runtime that the library is linked with, whichever others are loaded."""
        self._library.omp_set_num_threads(threads)

    def address(self, function: str) -> int:
        return ctypes.cast(self._library[f"dnnl_{function}"], ctypes.c_void_p).value or 0

    def call(self, function: str, *arguments: Any) -> None:
        status = self._library[f"dnnl_{function}"](*arguments)
        if status:
            raise (UnimplementedError if status == _UNIMPLEMENTED else Error)(f"dnnl_{function} gave status {status}")

    def create(self, kind: str, function: str, *arguments: Any) -> Handle:
        address = ctypes.c_void_p()
        self.call(function, ctypes.byref(address), *arguments)
        return Handle(address, self._library[f"dnnl_{kind}_destroy"])

    def layout_of(self, array: Array) -> Handle:
        strides = dims(stride // array.itemsize for stride in array.strides)
        return self.create("memory_desc", "memory_desc_create_with_strides", *_shape_and_type(array), strides)

    def any_layout(self, array: Array) -> Handle:
        """The array's shape and type, in a layout that a plan may choose."""
        return self.create("memory_desc", "memory_desc_create_with_tag", *_shape_and_type(array), _ANY_FORMAT)

    def plan(self, operation: str, *arguments: Any) -> Handle:
        return self.create("primitive_desc", f"{operation}_primitive_desc_create", *arguments)

    def implementation(self, plan: Handle) -> str:
        name = ctypes.c_char_p()
        self.call("primitive_desc_query", plan, _QUERY_IMPLEMENTATION, 0, ctypes.byref(name))
        return (name.value or b"").decode()

    def chosen_layout(self, plan: Handle, slot: Slot) -> ctypes.c_void_p:
        """The plan owns it. It has no bytes if the plan takes no such argument."""
        return ctypes.c_void_p(self._library.dnnl_primitive_desc_query_md(plan, _QUERY_ARGUMENT, slot))

    def nbytes(self, layout: ctypes.c_void_p) -> int:
        return int(self._library.dnnl_memory_desc_get_size(layout))

    def memory(self, layout: Handle | ctypes.c_void_p, array: Array) -> Handle:
        """The caller keeps the array alive."""
        return self.create("memory", "memory_create", layout, self.engine, ctypes.c_void_p(array.ctypes.data))


class Step:
    """A primitive together with the memory objects that it is run on."""

    def __init__(self, dnnl: Dnnl, plan: Handle, memories: Mapping[Slot, Handle]) -> None:
        self._dnnl, self._memories = dnnl, memories
        self._primitive = dnnl.create("primitive", "primitive_create", plan)
        arguments = [_Argument(slot, memory.address) for slot, memory in memories.items()]
        self._table = (_Argument * len(arguments))(*arguments)

    @property
    def arguments(self) -> tuple[int, ...]:
        """Those of `dnnl_primitive_execute`."""
        return self._primitive.address, self._dnnl.stream.address, len(self._table), ctypes.addressof(self._table)

    def run(self) -> None:
        self._dnnl.call("primitive_execute", self._primitive, self._dnnl.stream, len(self._table), self._table)


def dims(sizes: Iterable[int]) -> Any:
    return (ctypes.c_int64 * 12)(*sizes)


@cache
def installed_dnnl() -> Dnnl | None:
    """The newest build for OpenMP. One for SYCL pays for a queue in each call, so it would be a weak peer."""
    # The system's copy comes first: asked for by its bare name, any copy that is loaded already would answer.
    paths = (ctypes.util.find_library("dnnl"), *_environment_copies(), wheel_file("onednn-cpu-gomp", _SONAME))
    libraries = [library for library in map(open_library, paths) if library]
    usable = [each for each in libraries if _version(each).major == 3 and _version(each).cpu_runtime == _OPENMP_RUNTIME]
    return Dnnl(max(usable, key=_version_number)) if usable else None


def loading_environment() -> dict[str, str]:
    """What a process must be started with to load conda's build, which needs the newer C++ library beside it.

    By the time that oneDNN is opened, NumPy has loaded the system's, and a process can only have one.
    """
    beside = [path.with_name("libstdc++.so.6") for path in _environment_copies()]
    first = next(filter(Path.exists, beside), None)
    return {"LD_PRELOAD": f"{first} {os.environ.get('LD_PRELOAD', '')}".strip()} if first else {}


def _environment_copies() -> list[Path]:
    prefixes = filter(None, (os.environ.get("CONDA_PREFIX"), sys.prefix))
    return [path for prefix in prefixes if (path := Path(prefix, "lib", _SONAME).absolute()).exists()]


def _version(library: ctypes.CDLL) -> Any:
    library.dnnl_version.restype = ctypes.POINTER(_Version)
    return library.dnnl_version().contents


def _version_number(library: ctypes.CDLL) -> tuple[int, int, int]:
    version = _version(library)
    return version.major, version.minor, version.patch


def _shape_and_type(array: Array) -> tuple[int, Any, int]:
    if array.dtype.name not in _DATA_TYPES:
        raise UnimplementedError(f"oneDNN has no {array.dtype.name}")
    return array.ndim, dims(array.shape), _DATA_TYPES[array.dtype.name]
