"""NVIDIA's driver API and cuBLAS, as their manuals describe them, over the emulator.

Work on a stream waits until something synchronises with it, device memory cannot be reached by its own addresses,
and a fault spoils the context for good. The clock that events read advances by the time that each kernel takes, and
by `GRAPH_LAUNCH_SECONDS` when a graph is launched.

Variables plant failures in the kernels whose PTX matches their pattern: `STAND_IN_FAULTS` an illegal address,
`STAND_IN_CRASHES` the end of the process, and `STAND_IN_HANGS` a kernel that never returns.
"""

import ctypes
import itertools
import json
import os
import re
import signal
import threading
import time
import traceback
from ctypes import POINTER, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import partial

import ml_dtypes
import numpy as np
from emulated_gpu import EmulatedModule

from tilewright.backends import DeviceError
from tilewright.backends.cuda import ANCHOR, CudaBackend
from tilewright.codegen.gpu.generate import generate_anchor
from tilewright.ir.spec import parse_spec
from tilewright.runtime.buffers import allocate_fenced
from tilewright.targets.lookup import resolve_target

INVALID_VALUE, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX, ILLEGAL_ADDRESS, WHILE_CAPTURING = 1, 100, 201, 218, 700, 900
GRAPH_LAUNCH_SECONDS = 1000
_ELSEWHERE = 1 << 60
_CAPABILITY = int(os.environ.get("STAND_IN_CAPABILITY", 90))
_ATTRIBUTES = {16: 1, 75: _CAPABILITY // 10, 76: _CAPABILITY % 10, 97: (227 if _CAPABILITY == 90 else 99) << 10}
_OUT = POINTER(c_void_p)

_functions, _objects, _memory, _numbers = {}, {}, {}, itertools.count(16, 16)
_thread, _queue = threading.local(), []
state = {"fault": 0, "capture": None, "to_device": 0, "to_host": 0, "clock": 0.0}


class RefusedError(Exception):
    pass


def require(holds, status=INVALID_VALUE):
    if not holds:
        raise RefusedError(status)


def entry(*parameters, needs_context=True):
    def register(function):
        def guarded(*arguments):
            try:
                if needs_context:
                    require(getattr(_thread, "depth", 0), INVALID_CONTEXT)
                    require(not state["fault"], state["fault"])
                function(*arguments)
            except RefusedError as refusal:
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return 999
            return 0

        _functions[function.__name__] = ctypes.CFUNCTYPE(c_int, *parameters)(guarded)

    return register


def address_of(name):
    return ctypes.cast(_functions[name], c_void_p).value if name in _functions else 0


def _new(out, value):
    out[0] = handle = next(_numbers)
    _objects[handle] = value


def _bytes(address, nbytes):
    for start, block in _memory.items():
        if start <= address and address + nbytes <= start + len(block):
            return block[address - start :][:nbytes]
    raise RefusedError(INVALID_VALUE)


def _enqueue(stream, work):
    require(_objects.get(stream) == "stream")
    (_queue if state["capture"] is None else state["capture"]).append(work)


def _drain(*_):
    require(state["capture"] is None, WHILE_CAPTURING)
    try:
        while _queue:
            start = time.perf_counter()
            _queue.pop(0)()
            state["clock"] += time.perf_counter() - start
    except DeviceError:
        state["fault"] = ILLEGAL_ADDRESS
    require(not state["fault"], state["fault"])


def _define(name, function, *parameters, **options):
    def named(*arguments):
        function(*arguments)

    named.__name__ = name
    entry(*parameters, **options)(named)


def _is_planted(failure, ptx):
    pattern = os.environ.get(f"STAND_IN_{failure}")
    return pattern and re.search(pattern, ptx)


def _move(step):
    _thread.depth = getattr(_thread, "depth", 0) + step


_bare = partial(_define, needs_context=False)
_bare("cuInit", lambda _: require(_CAPABILITY, NO_DEVICE), c_uint)
_bare("cuDriverGetVersion", lambda out: out.__setitem__(0, 13000), POINTER(c_int))
_bare("cuDeviceGet", lambda out, number: out.__setitem__(0, number), POINTER(c_int), c_int)
_bare("cuDeviceGetAttribute", lambda out, x, _: out.__setitem__(0, _ATTRIBUTES[x]), POINTER(c_int), c_int, c_int)
_bare("cuDeviceGetName", lambda out, *_: ctypes.memmove(out, b"Stand-in\0", 9), c_void_p, c_int, c_int)
_bare("cuDevicePrimaryCtxRetain", lambda out, _: _new(out, "context"), _OUT, c_int)
_bare("cuCtxPushCurrent", lambda context: (require(_objects[context] == "context"), _move(1)), c_void_p)
_bare("cuCtxPopCurrent", lambda _: _move(-1), _OUT)
_define("cuStreamCreate", lambda out, _: _new(out, "stream"), _OUT, c_uint)
_define("cuEventCreate", lambda out, _: _new(out, []), _OUT, c_uint)
_define("cuGraphInstantiateWithFlags", lambda out, graph, _: _new(out, list(_objects[graph])), _OUT, c_void_p, c_int64)
_define("cuGraphUpload", lambda graph, _: require(graph in _objects), c_void_p, c_void_p)
_define("cuStreamBeginCapture", lambda *_: state.update(capture=[]), c_void_p, c_int)
_define("cuStreamEndCapture", lambda _, out: (_new(out, state["capture"]), state.update(capture=None)), c_void_p, _OUT)
_define("cuMemFree", _memory.pop, c_void_p)
_define("cuStreamSynchronize", _drain, c_void_p)
for _name in ("cuEventDestroy", "cuGraphDestroy", "cuGraphExecDestroy", "cuModuleUnload"):
    _define(_name, _objects.pop, c_void_p)


@entry(c_void_p, c_void_p)
def cuGraphLaunch(graph, stream):
    _enqueue(stream, lambda: state.update(clock=state["clock"] + GRAPH_LAUNCH_SECONDS))
    for work in _objects[graph]:
        _enqueue(stream, work)


@entry(c_void_p, c_void_p, c_uint)
def cuEventRecordWithFlags(event, stream, is_external):
    """In a graph, only an external event takes a time stamp. Outside one, that flag is refused."""
    is_capturing = state["capture"] is not None
    require(is_capturing or not is_external)
    if is_external or not is_capturing:
        _enqueue(stream, lambda: _objects[event].append(state["clock"]))


@entry(c_uint, POINTER(c_int), POINTER(c_void_p), c_void_p, needs_context=False)
def cuPointerGetAttributes(count, attributes, answers, address):
    """Of device memory on the first GPU, which is not managed."""
    _bytes(address, 1)
    memory_type, is_managed, ordinal = 2, 8, 9
    for at in range(count):
        c_int.from_address(answers[at]).value = {memory_type: 2, is_managed: 0, ordinal: 0}[attributes[at]]


@entry(POINTER(c_float), c_void_p, c_void_p)
def cuEventElapsedTime(out, start, end):
    out[0] = 1e3 * (_objects[end].pop() - _objects[start].pop())


@entry(_OUT, c_size_t)
def cuMemAlloc(out, nbytes):
    require(nbytes)
    block = allocate_fenced(nbytes + -nbytes % 256)[:nbytes]
    block[:] = 0xAB
    out[0] = address = block.ctypes.data + _ELSEWHERE
    _memory[address] = block


@entry(c_void_p, ctypes.c_ubyte, c_size_t, c_void_p)
def cuMemsetD8Async(address, value, nbytes, stream):
    _enqueue(stream, partial(_bytes(address, nbytes).fill, value))


@entry(c_void_p, c_void_p, c_size_t, c_void_p)
def cuMemcpyHtoDAsync(address, host, nbytes, stream):
    state["to_device"] += nbytes
    _enqueue(stream, partial(ctypes.memmove, _bytes(address, nbytes).ctypes.data, host, nbytes))


@entry(c_void_p, c_void_p, c_size_t, c_void_p)
def cuMemcpyDtoHAsync(host, address, nbytes, stream):
    state["to_host"] += nbytes
    _enqueue(stream, partial(ctypes.memmove, host, _bytes(address, nbytes).ctypes.data, nbytes))


@entry(_OUT, c_char_p, c_uint, c_void_p, c_void_p)
def cuModuleLoadDataEx(out, image, *_):
    """The first line of a kernel's PTX says how to generate its IR again."""
    ptx = image.decode()
    require(int(re.search(r"\.target sm_(\d+)", ptx)[1]) <= _CAPABILITY, INVALID_PTX)
    if ANCHOR in ptx:
        source = str(generate_anchor(resolve_target("cuda-sm_90"), ANCHOR))
    else:
        about, backend = json.loads(ptx.partition("\n")[0].removeprefix("//")), CudaBackend()
        workload, target = parse_spec(about["workload"]), resolve_target(about["target"])
        source, _ = backend.source(workload, backend.space(workload, target, 1).read(about["schedule"]), target)
    _new(out, (ptx, EmulatedModule(source)))


@entry(_OUT, c_void_p, c_char_p)
def cuModuleGetFunction(out, module, name):
    head = re.search(rf"\.entry {name.decode()}\((.*?)\)\s*\.maxntid (\d+)", _objects[module][0], re.DOTALL)
    limits = {"parameters": head[1].count(".param"), "threads": int(head[2]), "shared": 48 << 10}
    _new(out, {"module": module, "name": name.decode(), **limits})


@entry(c_void_p, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    require(attribute == 8 and value <= _ATTRIBUTES[97])
    _objects[function]["shared"] = value


@entry(c_void_p, *[c_uint] * 7, c_void_p, POINTER(POINTER(ctypes.c_uint64)), c_void_p)
def cuLaunchKernel(handle, blocks, y, z, threads, block_y, block_z, shared, stream, parameters, extra):
    function = _objects[handle]
    require(y == z == block_y == block_z == 1 and not extra)
    require(blocks and threads <= function["threads"] and shared <= function["shared"])
    addresses = [parameters[at][0] - _ELSEWHERE for at in range(function["parameters"])]

    def run():
        ptx, module = _objects[function["module"]]
        if _is_planted("FAULTS", ptx):
            raise DeviceError
        if _is_planted("CRASHES", ptx):
            signal.raise_signal(signal.SIGSEGV)
        if _is_planted("HANGS", ptx):
            threading.Event().wait()
        module.launch(function["name"], blocks, threads, shared, addresses)

    _enqueue(stream, run)


_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 3: np.int8, 10: np.int32, 14: ml_dtypes.bfloat16}
_MATRIX = c_void_p, c_int, c_int
_BATCH = *_MATRIX, c_int64
NOT_SUPPORTED = 15
_define("cublasCreate_v2", lambda out: _new(out, {}), _OUT)
_define("cublasSetStream_v2", lambda handle, stream: _objects[handle].update(stream=stream), c_void_p, c_void_p)
_define("cublasSetWorkspace_v2", lambda _, address, nbytes: _bytes(address, nbytes), c_void_p, c_void_p, c_size_t)
_define("cublasGetVersion_v2", lambda _, out: out.__setitem__(0, 130102), c_void_p, POINTER(c_int))


def _gemm(handle, trans_a, trans_b, m, n, k, alpha, a, b, beta, c, batches, compute):
    """A matrix is its address, type, leading dimension and batch stride. It is column-major."""

    def matrices(address, kind, leading, stride, rows, columns, is_transposed):
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        require(leading >= rows)
        size, last = np.dtype(_TYPES[kind]).itemsize, (batches - 1) * stride + (columns - 1) * leading + rows
        memory, strides = _bytes(address, size * last), (stride * size, size, leading * size)
        stored = np.ndarray((batches, rows, columns), _TYPES[kind], memory, 0, strides)
        return stored.mT if is_transposed else stored

    require(a[1] != 3 or a[2] % 4 == b[2] % 4 == 0, NOT_SUPPORTED)  # int8 needs whole words.
    a, b, c = matrices(*a, m, k, trans_a), matrices(*b, k, n, trans_b), matrices(*c, m, n, 0)
    require(c.dtype == {68: np.float32, 77: np.float32, 70: np.float64, 72: np.int32}[compute])
    alpha, beta = (np.frombuffer(ctypes.string_at(each, c.itemsize), c.dtype)[0] for each in (alpha, beta))
    require(beta == 0)
    _enqueue(_objects[handle]["stream"], lambda: np.copyto(c, alpha * (a.astype(float) @ b.astype(float)), "unsafe"))


@entry(c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int)
def cublasGemmEx(*given):
    a, b, c = ((*given[at : at + 3], 0) for at in (7, 10, 14))
    _gemm(*given[:7], a, b, given[13], c, 1, given[17])


@entry(c_void_p, *[c_int] * 5, c_void_p, *_BATCH, *_BATCH, c_void_p, *_BATCH, c_int, c_int, c_int)
def cublasGemmStridedBatchedEx(*given):
    a, b, c = (given[at : at + 4] for at in (7, 11, 16))
    _gemm(*given[:7], a, b, given[15], c, *given[20:22])
