"""Arrays that stay on a device, passed to and from other libraries by DLPack."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BF16, DType
from tilewright.ir.errors import OperandError
from tilewright.ir.operand import Operand
from tilewright.targets.gpus import ALIGNMENT

_HOST = 1
_CODES = {"int": 0, "uint": 1, "float": 2, "half": 2, "bool": 6}
_BFLOAT = 4
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """`DLTensor`, with which a capsule's `DLManagedTensor` begins."""

    _fields_ = (
        *(("data", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32)),
        *(("ndim", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64))),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class Borrowed:
    address: int
    capsule: object
    """It is never marked as consumed, so it hands the array back when it is collected."""


def is_on_device(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] != _HOST


def borrow(array: Any, operand: Operand, device: tuple[int, int], stream: int) -> Borrowed:
    """The owner orders its pending writes before whatever `stream` runs next."""
    if (found := tuple(map(int, array.__dlpack_device__()))) != device:
        raise OperandError(f"{operand.name} lies on the DLPack device {found}, and the kernel runs on {device}")
    try:
        capsule = array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError) as error:
        raise OperandError(f"{operand.name} cannot be passed by DLPack: {error}") from None
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    shape, address = tuple(tensor.shape[: tensor.ndim]), tensor.data + tensor.byte_offset
    if (tensor.code, tensor.bits, tensor.lanes) != (_code(operand.dtype), operand.dtype.bits, 1):
        raise OperandError(f"{operand.name} must have dtype {operand.dtype.numpy}")
    if shape != operand.shape:
        raise OperandError(f"{operand.name} must have shape {operand.shape}, not {shape}")
    strides = zip(shape, tensor.strides[: tensor.ndim] if tensor.strides else (), operand.strides, strict=False)
    if address % ALIGNMENT or any(size > 1 and given != dense for size, given, dense in strides):
        raise OperandError(f"{operand.name} must be row-major and aligned to {ALIGNMENT} bytes; pass a copy of it")
    return Borrowed(address, capsule)


class DeviceArray:
    """A finished result on a device. `torch.from_dlpack` and its like take it without a copy, and NumPy copies it."""

    def __init__(self, buffer: Any, operand: Operand, device: tuple[int, int]) -> None:
        self._buffer, self._operand, self._device = buffer, operand, device
        self.shape, self.dtype = operand.shape, operand.dtype.numpy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("an array on a device reaches NumPy only by a copy")
        return np.asarray(self._buffer.read().view(self.dtype).reshape(self.shape), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self, *, stream: object = None, max_version: object = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """NumPy writes the capsule, and sees to its lifetime, for an array that it never reads."""
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("it is only passed where it lies; use np.asarray for a copy on the host")
        capsule = np.asarray(_Disguise(self._buffer, self._operand)).__dlpack__()
        tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
        (tensor.device_type, tensor.device_id), tensor.code = self._device, _code(self._operand.dtype)
        return capsule

    def __repr__(self) -> str:
        return f"<tilewright device array {self._operand.dtype}{list(self.shape)}>"


class _Disguise:
    def __init__(self, buffer: Any, operand: Operand) -> None:
        self.buffer, layout = buffer, {"shape": operand.shape, "typestr": f"u{operand.dtype.size}"}
        self.__array_interface__ = {"version": 3, "data": (buffer.address, False), **layout}


def _code(dtype: DType) -> int:
    return _BFLOAT if dtype == BF16 else _CODES[dtype.kind]
