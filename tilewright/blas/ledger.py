"""Reading the ledger that the recorder filled."""

import os
from dataclasses import dataclass
from typing import Any

from tilewright.frontends.recorded import BETAS, RecordedCall
from tilewright.ir.errors import SpecError
from tilewright.ir.routines import ROUTINES, Routine
from tilewright.targets.limits import MAX_THREADS
from tilewright.targets.target import CACHE_LINE

from .interfaces import ENTRIES, LEADING, STRIDES, Entry, Flag
from .recorder import HEADER, LIBRARIES_OFFSET, LIBRARY, SLOT, SLOT_BITS, SLOTS_OFFSET


@dataclass(frozen=True)
class Ledger:
    calls: list[RecordedCall]
    """Those that took the most time come first."""
    busy_seconds: float
    """The time in which at least one thread of one process was in a call."""


class _UnservableError(Exception):
    """No kernel can take a call. The message says why."""


def read_ledger(data: bytes) -> Ledger:
    (header,) = HEADER.unpack(data[:LIBRARIES_OFFSET])
    paths = {
        int(each["fingerprint"]): os.fsdecode(each["path"].tobytes().rstrip(b"\0"))
        for each in LIBRARY.unpack(data[LIBRARIES_OFFSET:SLOTS_OFFSET])
    }
    slots = SLOT.unpack(memoryview(data)[SLOTS_OFFSET:])
    # A process that was killed may have left a slot half written.
    slots = slots[(slots["is_written"] > 0) & (slots["calls"] > 0)]
    calls = [_call(dict(zip(SLOT.lengths, slot, strict=True)), paths) for slot in slots.tolist()]
    if header["unlisted_calls"]:
        reason = f"calls beyond the first {1 << SLOT_BITS:,} kinds or so"
        count, seconds = int(header["unlisted_calls"]), int(header["unlisted_nanoseconds"]) / 1e9
        unknown: dict[str, Any] = {"routine": "others", "shape": "", "threads": 1, "library": "", "symbol": ""}
        calls.append(RecordedCall(**unknown, workload=None, reason=reason, count=count, seconds=seconds))
    return Ledger(sorted(calls, key=lambda each: -each.seconds), int(header["busy_nanoseconds"]) / 1e9)


def _call(slot: dict[str, Any], paths: dict[int, str]) -> RecordedCall:
    entry, flags = ENTRIES[slot["entry"]], Flag(slot["code"] % (1 << len(Flag)))
    sizes = {name: slot[name] for name in ("m", "n", "k") if name in entry.family.parameters}
    try:
        workload, reason = _workload(entry, flags, sizes, slot), ""
    except _UnservableError as error:
        workload, reason = None, str(error)
    lowest_bits = [int(bits) | CACHE_LINE for bits in slot["low_address_bits"]]
    return RecordedCall(
        routine=entry.routine,
        shape="x".join(map(str, sizes.values())) + f":batch={slot['batch']}" * (slot["batch"] != 1),
        workload=workload,
        reason=reason,
        count=slot["calls"],
        seconds=slot["nanoseconds"] / 1e9,
        threads=min(slot["threads"], MAX_THREADS),
        library=paths.get(slot["library"], ""),
        symbol=entry.symbol,
        beta=BETAS[slot["beta"]],
        alignment=tuple(bits & -bits for bits in lowest_bits),
        batch_strides=tuple(slot[name] if workload and workload.batches > 1 else 0 for name in STRIDES),
        scattered=slot["batch"] if Flag.SCATTERED in flags else 0,
    )


def _workload(entry: Entry, flags: Flag, sizes: dict[str, int], slot: dict[str, Any]) -> Routine:
    if not (routine := ROUTINES.get(entry.family.operator)):
        raise _UnservableError("this routine has no kernels")
    if min(*sizes.values(), slot["batch"]) < 1:
        raise _UnservableError("calls with a size below 1")
    if slot["is_alpha_zero"]:
        raise _UnservableError("calls with an alpha of 0")
    used = [name for name in LEADING if name in entry.family.parameters]
    if min(slot[name] for name in used) < 1 or min(slot[name] for name in STRIDES) < 0:
        raise _UnservableError("calls with a stride that does not go forward")
    fields: dict[str, Any] = sizes | {name: Flag[name.upper()] in flags for name in routine.flags}
    if slot["batch"] > 1 and Flag.SCATTERED not in flags:
        fields["batch"] = slot["batch"]
    try:
        return routine(**fields, number=entry.number, leading=(slot["lda"], slot["ldb"], slot["ldc"]))
    except SpecError:
        raise _UnservableError("calls with a leading dimension that is too small") from None
