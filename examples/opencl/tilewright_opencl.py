"""Plain f32 products on any OpenCL device. The backend writes OpenCL C, and needs no LLVM."""

import itertools
import time
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl

from tilewright import backends as tb

CHOICES = {"rows": (4, 1, 2, 8), "columns": (8, 1, 2, 4, 16), "unroll": (1, 2, 4), "group": (16, 4, 64)}
SPAN = 1 << 40
"""OpenCL's buffers have no addresses, so each is given a range of this many made-up ones."""

# Each array comes as a buffer and an offset. A tile that would overhang the last row computes that row again.
PRODUCT = """
#define AT(x) ((__global float *)(x##_buffer + x##_offset))
#define ARRAY(x) __global char *x##_buffer, ulong x##_offset
__kernel void product(ARRAY(a), ARRAY(b), ARRAY(out), ARRAY(workspace)) {
    long row = get_global_id(0) / (N / COLUMNS) * ROWS, column = get_global_id(0) % (N / COLUMNS) * COLUMNS;
    if (row >= M) return;
    VECTOR sums[ROWS] = {0};
    #pragma unroll UNROLL
    for (long k = 0; k < K; k++) {
        VECTOR line = LOAD(AT(b) + k * N + column);
        #pragma unroll
        for (int i = 0; i < ROWS; i++) sums[i] += AT(a)[min(row + i, M - 1) * K + k] * line;
    }
    for (int i = 0; i < ROWS && row + i < M; i++) STORE(sums[i], AT(out) + (row + i) * N + column);
}
"""


class OpenClTarget(tb.Target):
    backend = "opencl"


TARGET = OpenClTarget("opencl", tb.Caches(32 << 10, 512 << 10, 32 << 20))


class OpenClBackend:
    version = 1

    def accept(self, workload: tb.Workload) -> tb.Matmul:
        if not isinstance(workload, tb.Matmul) or workload != tb.Matmul(workload.m, workload.n, workload.k):
            raise tb.UnsupportedError(f"OpenCL only has plain f32 products, not {workload}")
        return workload

    def space(self, workload: tb.Workload, target: tb.Target, threads: int) -> tb.Space:
        product = self.accept(workload)
        return tb.choice_space("opencl product", CHOICES, lambda x: product.n % x["columns"] == 0)

    def compile(self, workload: tb.Workload, schedule: tb.Knobs, target: tb.Target) -> tb.Artifact:
        product, knobs = self.accept(workload), schedule.knobs()
        width = knobs["columns"]
        macros = {"M": f"{product.m}L", "N": f"{product.n}L", "K": f"{product.k}L"}
        macros |= {name.upper(): value for name, value in knobs.items()}
        if width == 1:
            macros |= {"VECTOR": "float", "LOAD(p)": "*(p)", "STORE(x, p)": "*(p) = x"}
        else:
            macros |= {
                "VECTOR": f"float{width}",
                "LOAD(p)": f"vload{width}(0, p)",
                "STORE(x, p)": f"vstore{width}(x, 0, p)",
            }
        source = "".join(f"#define {name} {value}\n" for name, value in macros.items()) + PRODUCT
        tiles = -(-product.m // knobs["rows"]) * product.n // width
        return tb.Artifact(
            source.encode(), launches=(tb.Launch("product", -(-tiles // knobs["group"]), knobs["group"]),)
        )

    def device(self, target: tb.Target) -> "OpenClDevice":
        return _first_device()


@cache
def _first_device() -> "OpenClDevice":
    try:
        return OpenClDevice(cl.CommandQueue(cl.create_some_context(interactive=False)))
    except cl.Error as error:
        raise tb.TargetError(f"this machine has no OpenCL device ({error}); install one, such as PoCL") from None


class OpenClBuffer:
    def __init__(self, queue: cl.CommandQueue, address: int, nbytes: int) -> None:
        self._queue, self.address, self._nbytes = queue, address, nbytes
        self.memory = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(nbytes + 1, np.uint8))

    def write(self, data: Any, offset: int = 0) -> None:
        cl.enqueue_copy(self._queue, self.memory, np.ascontiguousarray(data), dst_offset=offset)

    def read(self, offset: int = 0, nbytes: int | None = None) -> Any:
        data = np.empty(self._nbytes - offset if nbytes is None else nbytes, np.uint8)
        if data.size:
            cl.enqueue_copy(self._queue, data, self.memory, src_offset=offset)
        self._queue.finish()
        return data


class OpenClDevice:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._numbers = queue, itertools.count(1)
        self._buffers: WeakValueDictionary[int, OpenClBuffer] = WeakValueDictionary()

    def allocate(self, nbytes: int, *, fenced: bool = False) -> OpenClBuffer:
        number = next(self._numbers)
        self._buffers[number] = buffer = OpenClBuffer(self._queue, number * SPAN, nbytes)
        return buffer

    def load(self, artifact: tb.Artifact) -> tb.Executable:
        (launch,) = artifact.launches
        kernel = cl.Kernel(cl.Program(self._queue.context, artifact.code.decode()).build(["-w"]), launch.name)

        def run(addresses: Sequence[int]) -> None:
            arrays = ((self._buffers[int(each) // SPAN].memory, np.uint64(each % SPAN)) for each in addresses)
            kernel(self._queue, (launch.blocks * launch.threads,), (launch.threads,), *itertools.chain(*arrays))

        return run

    def timer(self, executable: tb.Executable, arguments: Any) -> tb.Timer:
        rows = itertools.cycle(arguments)

        def seconds(calls: int) -> float:
            start = time.perf_counter()
            for row in itertools.islice(rows, calls):
                executable(row)
            self._queue.finish()
            return time.perf_counter() - start

        return seconds

    def anchor(self, threads: int) -> tb.Timer:
        """The default schedule of one small product. Changing it would make stored ratios meaningless."""
        backend, product = OpenClBackend(), tb.Matmul(64, 64, 64)
        artifact = backend.compile(product, backend.space(product, TARGET, 1).default, TARGET)
        self._anchor = [self.allocate(product.output.nbytes) for _ in range(4)]
        return self.timer(self.load(artifact), [[buffer.address for buffer in self._anchor]])
