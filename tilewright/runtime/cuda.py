"""NVIDIA's driver, through `cuda-bindings`. All work goes to the first GPU's primary context.

PyTorch, JAX and CuPy use that context too, so their arrays are valid here.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tilewright.ir.dtypes import Array
from tilewright.ir.errors import DeviceError, TargetError

from .buffers import address_of
from .tensor_maps import TensorMap, encode

_DEFAULT_SHARED_BYTES = 48 << 10
"""A function that needs more shared memory than this must ask for it."""
_LOG_BYTES = 4096


@cache
def open_gpu() -> "Gpu":
    try:
        from cuda.bindings import driver
    except ImportError:
        raise TargetError("a GPU needs the package cuda-bindings; run `pip install 'tilewright[cuda]'`") from None
    try:
        driver.cuDriverGetVersion()  # The first call loads the driver, and raises if there is none.
        return Gpu(driver)
    except (RuntimeError, OSError, DeviceError) as error:
        cause = error if isinstance(error, DeviceError) else "NVIDIA's driver is not installed, or is too old"
        raise TargetError(
            f"no GPU can be used ({cause}); `compile --emit asm` and `tune --trials 0` need none"
        ) from None


class Gpu:
    dlpack_device = (2, 0)
    """DLPack's code for CUDA, and the GPU's number."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver
        self._ask("cuInit", 0)
        device = self._ask("cuDeviceGet", 0)

        def attribute(name: str) -> int:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._ask("cuDeviceGetAttribute", code, device))

        self.name = _text(self._ask("cuDeviceGetName", 256, device))
        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.units = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._context = self._ask("cuDevicePrimaryCtxRetain", device)
        self.stream = self.new_stream(self)
        """Where work goes unless another stream is named."""

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a function of the driver in our context, and give its result. A failure raises `DeviceError`."""
        return self.within(lambda: self._ask(name, *arguments))

    def within(self, action: Callable[[], Any]) -> Any:
        """Run `action` in our context. Any thread may call this, and gets its own context back afterwards."""
        self._ask("cuCtxPushCurrent", self._context)
        try:
            return action()
        finally:
            self.driver.cuCtxPopCurrent()

    def wait(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def new_stream(self, owner: object) -> Any:
        stream = self.call("cuStreamCreate", int(self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.release_with(owner, "cuStreamDestroy", stream)
        return stream

    def new_event(self, owner: object, is_timed: bool = False) -> Any:
        event = self.call("cuEventCreate", 0 if is_timed else int(self.driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.release_with(owner, "cuEventDestroy", event)
        return event

    def is_recording(self, stream: Any) -> bool:
        status = self.call("cuStreamIsCapturing", stream)
        return bool(status != self.driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def copy(self, destination: int, source: int, nbytes: int, stream: Any) -> None:
        self.call("cuMemcpyDtoDAsync", destination, source, nbytes, stream)

    def load(self, ptx: bytes) -> "GpuModule":
        log, option = bytearray(_LOG_BYTES), self.driver.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            return GpuModule(self, self.call("cuModuleLoadDataEx", ptx + b"\0", 2, options, [log, len(log)]))
        except DeviceError as error:
            raise DeviceError(f"{error}: {_text(log)}") from None

    def release_with(self, owner: object, name: str, handle: Any) -> None:
        """Call the driver's function `name` on `handle` once `owner` is collected.

        Errors are ignored, since every call fails after a kernel has faulted. At exit the driver frees everything.
        """

        def release() -> None:
            with contextlib.suppress(DeviceError):
                self.call(name, handle)

        weakref.finalize(owner, release).atexit = False

    def _ask(self, name: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self.driver, name)(*arguments)
        except RuntimeError as error:
            raise DeviceError(f"{name} failed ({error}); install the cuda-bindings that suit this driver") from None
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise DeviceError(f"{name} gave {status.name}")
        return results[0] if results else None


class GpuBuffer:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self._gpu, self.nbytes = gpu, nbytes
        self.address = int(gpu.call("cuMemAlloc", max(1, nbytes)))
        gpu.release_with(self, "cuMemFree", self.address)
        gpu.call("cuMemsetD8Async", self.address, 0, nbytes, gpu.stream)

    def write(self, data: Array, offset: int = 0) -> None:
        dense = np.ascontiguousarray(data)
        self._gpu.call("cuMemcpyHtoDAsync", self.address + offset, address_of(dense), dense.nbytes, self._gpu.stream)
        self._gpu.wait()

    def read(self, offset: int = 0, nbytes: int | None = None) -> Array:
        data = np.empty(self.nbytes - offset if nbytes is None else nbytes, np.uint8)
        self._gpu.call("cuMemcpyDtoHAsync", address_of(data), self.address + offset, data.nbytes, self._gpu.stream)
        self._gpu.wait()
        return data


class GpuModule:
    def __init__(self, gpu: Gpu, handle: Any) -> None:
        self.gpu, self.handle = gpu, handle
        gpu.release_with(self, "cuModuleUnload", handle)


class GpuFunction:
    def __init__(
        self, module: GpuModule, name: str, blocks: int, threads: int, shared_bytes: int, maps: Sequence[TensorMap] = ()
    ) -> None:
        self._module, self._maps, gpu = module, maps, module.gpu
        self._handle = gpu.call("cuModuleGetFunction", module.handle, name.encode())
        self._shape = blocks, 1, 1, threads, 1, 1, shared_bytes
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = gpu.driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            gpu.call("cuFuncSetAttribute", self._handle, limit, shared_bytes)

    def __call__(self, addresses: Sequence[int], stream: Any) -> None:
        gpu = self._module.gpu
        maps = [gpu.within(partial(encode, each, int(addresses[each.argument]))) for each in self._maps]
        # A value whose type is given as None is a structure.
        parameters = (*map(int, addresses), *maps), (ctypes.c_ulonglong,) * len(addresses) + (None,) * len(maps)
        gpu.call("cuLaunchKernel", self._handle, *self._shape, stream, parameters, 0)


def _text(c_string: bytes | bytearray) -> str:
    return c_string.partition(b"\0")[0].decode(errors="replace")
