"""Tensor maps, which describe an array to a GPU's copying hardware.

The driver is called directly here. It wants a map on a 64-byte boundary, and `cuda-bindings` makes them on any of 16.
"""

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import lru_cache

from tilewright.ir.errors import DeviceError

from .buffers import allocate

_ELEMENT_CODES = {1: 0, 2: 1, 4: 2}
"""The hardware only copies, so every type passes as the unsigned integer of its size."""
_SWIZZLE_CODES = {32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _FETCH_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


@dataclass(frozen=True)
class TensorMap:
    """How one of a kernel's arrays lies, and in what boxes it is copied. Dimensions run from the dense one."""

    argument: int
    """The array's place among the kernel's arguments."""
    offset: int
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every dimension but the first."""
    box: tuple[int, ...]
    swizzle: int


class _Encoded(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_byte * 128),)


@lru_cache(maxsize=1024)
def encode(layout: TensorMap, address: int) -> ctypes.Structure:
    """The map for an array at this address, as a kernel takes it."""
    encoded, rank = _Encoded.from_buffer(allocate(ctypes.sizeof(_Encoded)).data), len(layout.sizes)
    status = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(
        ctypes.byref(encoded),
        _ELEMENT_CODES[layout.element_bytes],
        rank,
        c_void_p(address + layout.offset),
        (c_uint64 * rank)(*layout.sizes),
        (c_uint64 * rank)(*layout.strides),
        (c_uint32 * rank)(*layout.box),
        (c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLE_CODES[layout.swizzle],
        _FETCH_128_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise DeviceError(f"cuTensorMapEncodeTiled gave the status {status} for {layout}")
    return encoded
