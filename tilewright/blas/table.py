"""The table in which the server looks calls up: rows of conditions, with a kernel or with none, hashed by shape."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.backends.protocols import Artifact
from tilewright.ir.routines import Routine
from tilewright.ir.update import SLOTS

from .counts import Counters
from .decoding import SHAPE
from .interfaces import LEADING, ROUTINE_NAMES, Flag, routine_code
from .words import WORD, Layout, python_hash_of

TABLE = "tilewright_blas_table"
KERNELS = "tilewright_blas_kernels"
CHOOSE_TARGET = "tilewright_blas_target"

ANY = -1
ANY_UNALIASED = -2
"""As a leading dimension: any but those at which rows crowd into a few cache sets."""
LOST = -1
NO_LIBRARY = 0

FILTER_BITS = 14
TABLE_HEADER = Layout("hash_shift", filter=(1 << FILTER_BITS) // WORD)
"""The buckets follow it, each with its first row's offset or 0. The filter lets most calls that have no row pass
before they are decoded: it has a byte for each hash of a routine and the sum of its sizes."""
ROW = Layout(
    *(*SHAPE, "target", "library", "threads", "beta", *LEADING, "next", "number", "kernel", "workspace_bytes"),
    rows=len(SLOTS),
    columns=len(SLOTS),
)


@dataclass(frozen=True)
class Row:
    """Of the rows whose conditions a call meets, the first decides. One with no kernel passes the call on."""

    workload: Routine
    kernel: Artifact | None
    target: int = 0
    """The target's place among the library's."""
    library: int = NO_LIBRARY
    threads: int = ANY
    beta: int = ANY
    leading: tuple[int, ...] = (ANY, ANY, ANY)
    scattered: int = 0
    """The number of products in a scattered batch, each of which is the workload."""


def pack_table(rows: Sequence[Row], kernel_numbers: dict[bytes, int]) -> bytes:
    bucket_bits = (4 * len(rows) + 2).bit_length()
    buckets, rows_offset = [0] * (1 << bucket_bits), TABLE_HEADER.nbytes + (WORD << bucket_bits)
    records, sketches = [], np.zeros(1 << FILTER_BITS, np.uint8)
    for number, row in reversed(list(enumerate(rows))):
        workload, shape = row.workload, _shape(row)
        matrices = {matrix.name: matrix for matrix in workload.matrices}
        bucket = python_hash_of(shape) >> 64 - bucket_bits
        records.append(
            {
                **dict(zip((*SHAPE, *LEADING), (*shape, *row.leading), strict=True)),
                **{name: getattr(row, name) for name in ("target", "library", "threads", "beta")},
                "next": buckets[bucket],
                "number": number,
                "kernel": kernel_numbers[row.kernel.code] if row.kernel else LOST,
                "workspace_bytes": row.kernel.workspace_bytes if row.kernel else 0,
                "rows": [matrices[slot].rows if slot in matrices else 0 for slot in SLOTS],
                "columns": [matrices[slot].columns if slot in matrices else 0 for slot in SLOTS],
            }
        )
        buckets[bucket] = rows_offset + number * ROW.nbytes
        sum_of_sizes = sum(getattr(workload, name) for name in workload.sizes) % 2**32
        code = routine_code(workload.operator, workload.number)
        sketches[python_hash_of([code, sum_of_sizes]) >> 64 - FILTER_BITS] = 1
    header = TABLE_HEADER.pack([{"hash_shift": 64 - bucket_bits, "filter": sketches.view(np.int64)}])
    return header + np.array(buckets, np.int64).tobytes() + ROW.pack(records[::-1])


def counters_of(rows: Sequence[Row]) -> Counters:
    return Counters(ROUTINE_NAMES, [str(row.workload) for row in rows])


def without_idle_rows(rows: Sequence[Row]) -> list[Row]:
    """A shape with no kernel at all needs its rows only for counting, and its calls pass sooner without them."""
    served = {row.workload.bare for row in rows if row.kernel}
    return [row for row in rows if row.workload.bare in served]


def flags_of(workload: Routine) -> Flag:
    return Flag(sum(Flag[name.upper()] for name in workload.flags if getattr(workload, name)))


def _shape(row: Row) -> list[int]:
    workload = row.workload
    flags = flags_of(workload) | Flag.SCATTERED * bool(row.scattered)
    sizes = [getattr(workload, name) if name in workload.sizes else 1 for name in ("m", "n", "k")]
    return [routine_code(workload.operator, workload.number) | int(flags), *sizes, row.scattered or workload.batches]
