"""One workload's side-by-side timing on a device. On a GPU, a product's peer is cuBLAS."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.backends.cuda import CudaBackend, CudaDevice
from tilewright.backends.protocols import Artifact, Executable
from tilewright.backends.registry import device_for
from tilewright.backends.verify import Verifier
from tilewright.ir.dtypes import F32, F64, INT32
from tilewright.ir.errors import DeviceError, Error
from tilewright.ir.indexing import load
from tilewright.ir.loops import Loops
from tilewright.ir.matmul import Matmul
from tilewright.ir.nest import Nest
from tilewright.ir.operand import Operand
from tilewright.measure.rig import Rig
from tilewright.schedules.key import Key

from .contest import Outcome, our_contestants, take_turns
from .peers.contestant import Contestant

CUBLAS = "cuBLAS"

# These numbers are from cublas_api.h. The compute type follows from the type of the sums.
_COMPUTE_TYPES = {F32: 68, F64: 70, INT32: 72}
_COMPUTE_TF32 = 77
_DEFAULT_ALGORITHM = -1
_NOT_SUPPORTED = 15
_WORKSPACE_BYTES = 32 << 20
"""What NVIDIA recommends for sm_90. Within a graph, cuBLAS would otherwise allocate one for each call."""


def device_contest(key: Key, ours: Mapping[str, Artifact], rounds: int) -> Outcome:
    """Our kernels and the peer are verified alike, and then timed on the same buffers by the same timer."""
    device = device_for(key.setting.target)
    rig, verifier = Rig(key, device), Verifier(key.workload, device)
    runs = list(our_contestants(ours, verifier, rig))
    peers = list(_peers(verifier, rig))
    runs += [(peer.name, peer.run) for peer in peers]
    samples = take_turns(runs, 1, rounds)
    return Outcome(samples, None, {peer.name: peer.version for peer in peers})


class _NotSupportedError(DeviceError):
    """cuBLAS has no kernel for these types and sizes."""


def _peers(verifier: Verifier, rig: Rig) -> Iterator[Contestant]:
    device, workload = verifier.device, verifier.workload
    if not isinstance(device, CudaDevice) or not isinstance(workload, Matmul) or workload.dtype.cuda_code is None:
        return
    library = open_cublas()
    if not library:
        return
    peer = _Cublas(library, device, workload)
    try:
        fault = verifier.check(Artifact(b""), peer)
    except _NotSupportedError:
        return
    if fault:
        raise Error(f"cuBLAS {peer.version} gives a wrong result: {fault}")
    yield Contestant(CUBLAS, peer.version, device.timer(peer, rig.arguments(None, offsets=(0,))))


def open_cublas() -> ctypes.CDLL | None:
    """The library, from pip's packages, a CUDA toolkit or the system."""
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError):
        return None


class _Cublas:
    """The library's product, and then the whole epilogue as one elementwise kernel."""

    def __init__(self, library: ctypes.CDLL, device: CudaDevice, workload: Matmul) -> None:
        self._library, self._gpu, self._workload = library, device.gpu, workload
        self._handle, version = ctypes.c_void_p(), ctypes.c_int()
        self._workspace, self._sums = device.allocate(_WORKSPACE_BYTES), device.allocate(workload.output.nbytes)
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._call("cublasSetStream_v2", self._handle, ctypes.c_void_p(int(self._gpu.stream)))
        workspace = ctypes.c_void_p(self._workspace.address), ctypes.c_size_t(_WORKSPACE_BYTES)
        self._call("cublasSetWorkspace_v2", self._handle, *workspace)
        self._call("cublasGetVersion_v2", self._handle, ctypes.byref(version))
        self.version = f"{version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"
        self._epilogue = None if workload.epilogue.op == "load" else _epilogue_kernel(device, workload)

    def __call__(self, addresses: Sequence[int]) -> None:
        """cuBLAS's matrices are column-major, so it is asked for the transposed result: b's transpose times a's."""
        workload, (a, b, *extras, out, workspace) = self._workload, addresses
        sums = self._sums.address if self._epilogue else out
        is_batched, wide = workload.batch > 1, workload.dtype.wide
        scalar: Any = np.ctypeslib.as_ctypes_type(wide.numpy)

        def matrix(address: int, operand: Operand) -> list[Any]:
            described = [ctypes.c_void_p(address), operand.dtype.cuda_code, operand.shape[-1]]
            batch_stride = ctypes.c_int64(operand.size // workload.batch)
            return [*described, batch_stride] if is_batched else described

        # A single product goes to the routine that a user would call, which may choose other kernels.
        self._call(
            "cublasGemmStridedBatchedEx" if is_batched else "cublasGemmEx",
            self._handle,
            *(int(workload.tb), int(workload.ta)),
            *(workload.n, workload.m, workload.k),
            ctypes.byref(scalar(1)),
            *matrix(b, workload.inputs[1]),
            *matrix(a, workload.inputs[0]),
            ctypes.byref(scalar(0)),
            *matrix(sums, workload.output),
            *([workload.batch] if is_batched else []),
            _COMPUTE_TF32 if workload.fast and workload.dtype == F32 else _COMPUTE_TYPES[wide],
            _DEFAULT_ALGORITHM,
        )
        if self._epilogue:
            self._epilogue([*extras, sums, out, workspace])

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._gpu.within(lambda: self._library[name](*arguments)):
            raise (_NotSupportedError if status == _NOT_SUPPORTED else DeviceError)(f"{name} gave status {status}")


def _epilogue_kernel(device: CudaDevice, workload: Matmul) -> Executable:
    """A nest takes its inputs in the order of their names, so the sums come after the epilogue's own."""

    def element(*at: Any) -> Any:
        extras = tuple(load(replace(x, constant=False), *at[-len(x.shape) :]) for x in workload.inputs[2:])
        return workload.finish(load(replace(workload.output, name="sums"), *at), extras)

    backend, nest = CudaBackend(), Loops(Nest.of(workload.output.shape, element))
    return device.load(backend.compile(nest, backend.space(nest, device.target, 1).default, device.target))
