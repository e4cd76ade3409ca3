"""Arrays that stay on a GPU, passed to and from other libraries by DLPack. NVIDIA's `cuda.core` speaks the protocol."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.errors import OperandError, TargetError
from tilewright.ir.operand import Operand
from tilewright.targets.gpus import ALIGNMENT

_HOST_MEMORY = (1, 3)
"""DLPack's device types for ordinary memory and for memory that CUDA has pinned. NumPy reads both."""


@dataclass(frozen=True)
class Borrowed:
    """Another library's array, which stays alive for as long as its view does."""

    address: int
    view: object


def is_on_device(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] not in _HOST_MEMORY


def borrow(array: Any, operand: Operand, device: tuple[int, int], stream: int) -> Borrowed:
    """Check an array against its operand. Its owner orders its pending writes before whatever `stream` runs next."""
    found = tuple(map(int, array.__dlpack_device__()))
    if found != device:
        raise OperandError(f"{operand.name} lies on the DLPack device {found}, and the kernel runs on {device}")
    try:
        view = _cuda_core().utils.StridedMemoryView.from_dlpack(array, stream)
        dtype = view.dtype
    except (BufferError, RuntimeError, TypeError) as error:
        raise OperandError(f"{operand.name} cannot be passed by DLPack: {error}") from None
    if dtype != operand.dtype.numpy:
        raise OperandError(f"{operand.name} must have dtype {operand.dtype.numpy}, not {dtype}")
    if view.shape != operand.shape:
        raise OperandError(f"{operand.name} must have shape {operand.shape}, not {view.shape}")
    # A dense array may come without strides, and the stride of an axis of size 1 means nothing.
    axes = zip(operand.shape, view.strides or operand.strides, operand.strides, strict=True)
    is_dense = all(size == 1 or stride == dense_stride for size, stride, dense_stride in axes)
    if not is_dense or view.ptr % ALIGNMENT:
        raise OperandError(f"{operand.name} must be row-major and aligned to {ALIGNMENT} bytes; pass a copy of it")
    return Borrowed(view.ptr, view)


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

    def __dlpack__(self, **options: Any) -> Any:
        core = _cuda_core()
        memory = core.Buffer.from_handle(self._buffer.address, self._operand.nbytes, owner=self._buffer)
        return core.utils.StridedMemoryView.from_buffer(memory, self.shape, dtype=self.dtype).__dlpack__(**options)

    def __repr__(self) -> str:
        return f"<tilewright device array {self._operand.dtype}{list(self.shape)}>"


def _cuda_core() -> Any:
    try:
        import cuda.core.utils
    except ImportError as error:
        raise TargetError(f"arrays on a GPU need cuda-core ({error}); run `pip install 'tilewright[cuda]'`") from None
    return cuda.core
