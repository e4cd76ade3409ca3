"""NVIDIA's driver API and cuBLAS, as their manuals describe them, over the emulator.

Work on a stream waits until something synchronises with it, and of the work that may run next, the latest goes first.
Device memory cannot be reached by its own addresses, unless `STAND_IN_SHARES_MEMORY` makes all memory the device's. A
fault spoils the context for good. The clock that events read advances by the time that each kernel takes, and
by `GRAPH_LAUNCH_SECONDS` when a graph is launched.

Variables plant failures in the kernels whose PTX matches their pattern: `STAND_IN_FAULTS` an illegal address,
`STAND_IN_ERRS` a wrong result, `STAND_IN_CRASHES` the end of the process, and `STAND_IN_HANGS` an endless kernel.
"""

import ctypes
import gc
import itertools
import json
import os
import re
import signal
import threading
import time
import traceback
from collections import Counter
from ctypes import POINTER, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import partial

import ml_dtypes
import numpy as np
from emulated_gpu import EmulatedModule, encode_map

from tilewright.backends import DeviceError
from tilewright.backends.cuda import ANCHOR, CudaBackend
from tilewright.codegen.gpu.generate import generate_anchor
from tilewright.ir.custom import Custom
from tilewright.ir.spec import parse_spec
from tilewright.runtime.buffers import allocate_fenced
from tilewright.targets.lookup import resolve_target

INVALID_VALUE, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX, ILLEGAL_ADDRESS, WHILE_CAPTURING = 1, 100, 201, 218, 700, 900
UNJOINED = 904
GRAPH_LAUNCH_SECONDS = 1000
_ELSEWHERE = 0 if "STAND_IN_SHARES_MEMORY" in os.environ else 1 << 60
_CAPABILITY = int(os.environ.get("STAND_IN_CAPABILITY", 90))
_ATTRIBUTES = {16: 1, 75: _CAPABILITY // 10, 76: _CAPABILITY % 10, 97: (227 if _CAPABILITY == 90 else 99) << 10}
_OUT = POINTER(c_void_p)

_functions, _objects, _memory, _numbers = {}, {}, {}, itertools.count(16, 16)
_thread, _pending = threading.local(), {}
"""By its number, each piece of work that has not run, with the numbers of those that it waits for."""
state = {"fault": 0, "capture": None, "to_device": 0, "to_host": 0, "clock": 0.0, "calls": Counter()}


class RefusedError(Exception):
    pass


def require(holds, status=INVALID_VALUE):
    if not holds:
        raise RefusedError(status)


def entry(*parameters, needs_context=True):
    def register(function):
        def guarded(*arguments):
            state["calls"][function.__name__] += 1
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
    require(not _ELSEWHERE)
    return np.ctypeslib.as_array((ctypes.c_ubyte * nbytes).from_address(address))


class Stream:
    def __init__(self):
        self.last = set()
        """The numbers of the work that the next must wait for."""
        self.capture = None


class Event:
    def __init__(self):
        self.last, self.capture, self.times = set(), None, []


def _enqueue(handle, work):
    require(isinstance(stream := _objects.get(handle), Stream))
    (_pending if stream.capture is None else stream.capture)[number := next(_numbers)] = work, stream.last
    stream.last = {number}


def _run(wanted):
    """Run some work, and all that it waits for."""
    require(state["capture"] is None, WHILE_CAPTURING)
    needed, waiting = set(), list(wanted)
    while waiting:
        if (number := waiting.pop()) in _pending and number not in needed:
            needed.add(number)
            waiting += _pending[number][1]
    try:
        while needed:
            needed.remove(number := max(each for each in needed if not _pending[each][1] & needed))
            start = time.perf_counter()
            _pending.pop(number)[0]()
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
_define("cuStreamCreate", lambda out, _: _new(out, Stream()), _OUT, c_uint)
_define("cuEventCreate", lambda out, _: _new(out, Event()), _OUT, c_uint)
_define("cuGraphInstantiateWithFlags", lambda out, graph, _: _new(out, dict(_objects[graph])), _OUT, c_void_p, c_int64)
_define("cuGraphUpload", lambda graph, _: require(graph in _objects), c_void_p, c_void_p)
_define("cuMemFree", _memory.pop, c_void_p)
_define("cuStreamSynchronize", lambda stream: _run(_objects[stream].last), c_void_p)
_define(
    "cuStreamIsCapturing", lambda x, out: out.__setitem__(0, _objects[x].capture is not None), c_void_p, POINTER(c_int)
)
_define("cuCtxSynchronize", lambda: _run(_pending))
for _name in ("cuEventDestroy", "cuStreamDestroy", "cuGraphDestroy", "cuGraphExecDestroy", "cuModuleUnload"):
    _define(_name, _objects.pop, c_void_p)


@entry(c_void_p, c_int)
def cuStreamBeginCapture(handle, _):
    stream = _objects[handle]
    state["capture"], stream.capture, stream.last = stream.last, {}, set()


@entry(c_void_p, _OUT)
def cuStreamEndCapture(handle, out):
    """Every stream that took part must have been joined to the first."""
    first = _objects[handle]
    graph, ends = first.capture, set(first.last)
    for number in sorted(graph, reverse=True):
        ends |= graph[number][1] if number in ends else set()
    require(ends == set(graph), UNJOINED)
    for stream in (x for x in list(_objects.values()) if isinstance(x, Stream) and x.capture is graph):
        stream.capture, stream.last = None, set()
    first.last, state["capture"] = state["capture"], None
    _new(out, graph)


@entry(c_void_p, c_void_p)
def cuGraphLaunch(graph, handle):
    _enqueue(handle, lambda: state.update(clock=state["clock"] + GRAPH_LAUNCH_SECONDS))
    stream, numbers = _objects[handle], {each: next(_numbers) for each in _objects[graph]}
    for number, (work, earlier) in _objects[graph].items():
        _pending[numbers[number]] = work, stream.last | set(map(numbers.get, earlier))
    stream.last = stream.last | set(numbers.values())


@entry(c_void_p, c_void_p, c_uint)
def cuEventRecordWithFlags(event, stream, is_external):
    """In a graph, only an external event takes a time stamp. Outside one, that flag is refused."""
    is_capturing = _objects[stream].capture is not None
    require(is_capturing or not is_external)
    if is_external or not is_capturing:
        _enqueue(stream, lambda: _objects[event].times.append(state["clock"]))


@entry(c_void_p, c_void_p)
def cuEventRecord(event, stream):
    _objects[event].last, _objects[event].capture = _objects[stream].last, _objects[stream].capture


@entry(c_void_p, c_void_p, c_uint)
def cuStreamWaitEvent(handle, event, _):
    """A stream that waits for an event in a capture becomes part of that capture, which cannot wait for other work."""
    stream, event = _objects[handle], _objects[event]
    require(stream.capture is None or stream.capture is event.capture, WHILE_CAPTURING)
    stream.capture, stream.last = event.capture, stream.last | event.last


@entry(c_uint, POINTER(c_int), POINTER(c_void_p), c_void_p, needs_context=False)
def cuPointerGetAttributes(count, attributes, answers, address):
    """Of device memory on the first GPU, which is not managed."""
    _bytes(address, 1)
    memory_type, is_managed, ordinal = 2, 8, 9
    for at in range(count):
        c_int.from_address(answers[at]).value = {memory_type: 2, is_managed: 0, ordinal: 0}[attributes[at]]


@entry(POINTER(c_float), c_void_p, c_void_p)
def cuEventElapsedTime(out, start, end):
    out[0] = 1e3 * (_objects[end].times.pop() - _objects[start].times.pop())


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


@entry(c_void_p, c_void_p, c_size_t, c_void_p)
def cuMemcpyDtoDAsync(to, source, nbytes, stream):
    _enqueue(stream, partial(np.copyto, _bytes(to, nbytes), _bytes(source, nbytes)))


@entry(c_void_p, c_int, c_uint, c_void_p, *[POINTER(ctypes.c_uint64)] * 2, *[POINTER(c_uint)] * 2, *[c_int] * 4)
def cuTensorMapEncodeTiled(out, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, _, fill):
    require(out % 64 == 0 and steps[:rank] == [1] * rank and not interleave and not fill)
    geometry = sizes[:rank], strides[: rank - 1], box[:rank], (0, 32, 64, 128)[swizzle]
    ctypes.memmove(out, encode_map(address - _ELSEWHERE, (1, 2, 4)[kind], *geometry), 128)


def _with_source(workload):
    """A spec does not hold a user's kernel, but the process that compiled it does."""
    if not isinstance(workload, Custom):
        return workload
    return next(each for each in gc.get_objects() if type(each) is Custom and each == workload and each.known)


@entry(_OUT, c_char_p, c_uint, c_void_p, c_void_p)
def cuModuleLoadDataEx(out, image, *_):
    """The first line of a kernel's PTX says how to generate its IR again."""
    ptx = image.decode()
    require(int(re.search(r"\.target sm_(\d+)", ptx)[1]) <= _CAPABILITY, INVALID_PTX)
    if ANCHOR in ptx:
        source = str(generate_anchor(resolve_target("cuda-sm_90"), ANCHOR))
    else:
        about, backend = json.loads(ptx.partition("\n")[0].removeprefix("//")), CudaBackend()
        workload, target = _with_source(parse_spec(about["workload"])), resolve_target(about["target"])
        source, _ = backend.source(workload, backend.space(workload, target, 1).read(about["schedule"]), target)
    if _is_planted("ERRS", ptx):
        source = re.sub(r"^ *store .*addrspace\(1\).*$", "", str(source), count=1, flags=re.MULTILINE)
    _new(out, (ptx, EmulatedModule(str(source))))


@entry(_OUT, c_void_p, c_char_p)
def cuModuleGetFunction(out, module, name):
    head = re.search(rf"\.entry {name.decode()}\((.*?)\)\s*\.maxntid (\d+)", _objects[module][0], re.DOTALL)
    maps = head[1].count(".align 64")
    limits = {"arrays": head[1].count(".param") - maps, "maps": maps, "threads": int(head[2]), "shared": 48 << 10}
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
    addresses = [parameters[at][0] - _ELSEWHERE for at in range(function["arrays"])]
    maps = [ctypes.string_at(parameters[function["arrays"] + at], 128) for at in range(function["maps"])]

    def run():
        ptx, module = _objects[function["module"]]
        if _is_planted("FAULTS", ptx):
            raise DeviceError
        if _is_planted("CRASHES", ptx):
            signal.raise_signal(signal.SIGSEGV)
        if _is_planted("HANGS", ptx):
            threading.Event().wait()
        module.launch(function["name"], blocks, threads, shared, addresses, maps)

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
