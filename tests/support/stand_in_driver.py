"""NVIDIA's driver API and cuBLAS, as their manuals describe them, over the emulator.

Work on a stream waits until something synchronises with it, device memory cannot be reached by its own addresses,
and a fault spoils the context for good. `STAND_IN_FAULTS` names a part of the PTX of kernels that are to fault.
"""

import ctypes
import itertools
import json
import os
import re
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
_ELSEWHERE = 1 << 60
_CAPABILITY = int(os.environ.get("STAND_IN_CAPABILITY", 90))
_ATTRIBUTES = {16: 1, 75: _CAPABILITY // 10, 76: _CAPABILITY % 10, 97: (227 if _CAPABILITY == 90 else 99) << 10}
_OUT = POINTER(c_void_p)

_functions, _objects, _memory, _numbers = {}, {}, {}, itertools.count(16, 16)
_thread, _queue = threading.local(), []
state = {"fault": 0, "capture": None, "to_device": 0, "to_host": 0}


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
            _queue.pop(0)()
    except DeviceError:
        state["fault"] = ILLEGAL_ADDRESS
    require(not state["fault"], state["fault"])


def _define(name, function, *parameters, **options):
    def named(*arguments):
        function(*arguments)

    named.__name__ = name
    entry(*parameters, **options)(named)


def _move(step):
    _thread.depth = getattr(_thread, "depth", 0) + step


_bare = partial(_define, needs_context=False)
_bare("cuInit", lambda _: require(_CAPABILITY, NO_DEVICE), c_uint)
_bare("cuDeviceGet", lambda out, number: out.__setitem__(0, number), POINTER(c_int), c_int)
_bare("cuDeviceGetAttribute", lambda out, x, _: out.__setitem__(0, _ATTRIBUTES[x]), POINTER(c_int), c_int, c_int)
_bare("cuDeviceGetName", lambda out, *_: ctypes.memmove(out, b"Stand-in\0", 9), c_void_p, c_int, c_int)
_bare("cuDevicePrimaryCtxRetain", lambda out, _: _new(out, "context"), _OUT, c_int)
_bare("cuCtxPushCurrent", lambda context: (require(_objects[context] == "context"), _move(1)), c_void_p)
_bare("cuCtxPopCurrent", lambda _: _move(-1), _OUT)
_define("cuStreamCreate", lambda out, _: _new(out, "stream"), _OUT, c_uint)
_define("cuEventCreate", lambda out, _: _new(out, []), _OUT, c_uint)
_define(
    "cuEventRecord", lambda x, on: _enqueue(on, lambda: _objects[x].append(time.perf_counter())), c_void_p, c_void_p
)
_define("cuGraphInstantiateWithFlags", lambda out, graph, _: _new(out, list(_objects[graph])), _OUT, c_void_p, c_int64)
_define("cuGraphUpload", lambda graph, _: require(graph in _objects), c_void_p, c_void_p)
_define("cuGraphLaunch", lambda graph, stream: [_enqueue(stream, x) for x in _objects[graph]], c_void_p, c_void_p)
_define("cuStreamBeginCapture", lambda *_: state.update(capture=[]), c_void_p, c_int)
_define("cuStreamEndCapture", lambda _, out: (_new(out, state["capture"]), state.update(capture=None)), c_void_p, _OUT)
_define("cuMemFree", _memory.pop, c_void_p)
for _name in ("cuStreamSynchronize", "cuEventSynchronize"):
    _define(_name, _drain, c_void_p)
for _name in ("cuEventDestroy", "cuGraphDestroy", "cuGraphExecDestroy", "cuModuleUnload"):
    _define(_name, _objects.pop, c_void_p)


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
        if os.environ.get("STAND_IN_FAULTS", "\0") in ptx:
            raise DeviceError
        module.launch(function["name"], blocks, threads, shared, addresses)

    _enqueue(stream, run)


_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 3: np.int8, 10: np.int32, 14: ml_dtypes.bfloat16}
_MATRIX = c_void_p, c_int, c_int, c_int64
cublas = _functions
_define("cublasCreate_v2", lambda out: _new(out, {}), _OUT)
_define("cublasSetStream_v2", lambda handle, stream: _objects[handle].update(stream=stream), c_void_p, c_void_p)
_define("cublasSetWorkspace_v2", lambda _, address, nbytes: _bytes(address, nbytes), c_void_p, c_void_p, c_size_t)
_define("cublasGetVersion_v2", lambda _, out: out.__setitem__(0, 130102), c_void_p, POINTER(c_int))


@entry(c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int, c_int)
def cublasGemmStridedBatchedEx(handle, trans_a, trans_b, m, n, k, alpha, *rest):
    def matrices(address, kind, leading, stride, rows, columns, is_transposed):
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        require(leading >= rows)
        size, last = np.dtype(_TYPES[kind]).itemsize, (batches - 1) * stride + (columns - 1) * leading + rows
        memory, strides = _bytes(address, size * last), (stride * size, size, leading * size)
        stored = np.ndarray((batches, rows, columns), _TYPES[kind], memory, 0, strides)
        return stored.mT if is_transposed else stored

    batches, compute, _ = rest[13:]
    a, b, c = matrices(*rest[:4], m, k, trans_a), matrices(*rest[4:8], k, n, trans_b), matrices(*rest[9:13], m, n, 0)
    require(c.dtype == {68: np.float32, 77: np.float32, 70: np.float64, 72: np.int32}[compute])
    factor, beta = (np.frombuffer(ctypes.string_at(each, c.itemsize), c.dtype)[0] for each in (alpha, rest[8]))
    require(beta == 0)
    _enqueue(_objects[handle]["stream"], lambda: np.copyto(c, factor * (a.astype(float) @ b.astype(float)), "unsafe"))
