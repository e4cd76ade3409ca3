"""The columns of each command's table."""

from collections import Counter
from functools import lru_cache

from tilewright.backends.registry import show_schedule
from tilewright.ir.errors import SpecError
from tilewright.ir.spec import parse_spec
from tilewright.ir.units import gflops, show_bytes, show_seconds
from tilewright.schedules.goal import Goal

from .output import Columns, Row, show_factor


@lru_cache(maxsize=1024)
def _flops(spec: str) -> int:
    """It is 0 where no one number tells, as for a range of sizes."""
    try:
        return 0 if (workload := parse_spec(spec)).symbols else workload.flops
    except SpecError:
        return 0


def show_rate(row: Row, seconds: float | None) -> str:
    flops = round(row["gflops"] * row["seconds"] * 1e9) if "gflops" in row else _flops(row["workload"])
    return f"{gflops(flops, seconds):.1f}" if seconds and flops else "-"


def _remarks(winner: Row) -> str:
    goal = Goal(winner["objective"], winner["max_workspace"])
    remarks = {"predicted": winner["origin"] == "predicted", "stale": winner["stale"], f"for {goal}": goal.flags}
    return "".join(f" ({remark})" for remark, applies in remarks.items() if applies)


def _held_out(ranking: Row) -> str:
    if ranking["in_prior"]:
        return "no: in the prior"
    return "yes" if ranking["counted"] else "not counted: too few trials, on it or on other shapes"


TASKS: Columns = {
    "workload": lambda row: row["workload"],
    ">count": lambda row: row["count"],
    "name": lambda row: row["name"],
}

_KEY: Columns = {
    "workload": lambda row: row["workload"],
    "target": lambda row: row["target"],
    ">threads": lambda row: row["threads"],
    "cache": lambda row: row["cache"],
}

MODEL: Columns = {
    **_KEY,
    ">trials": lambda row: row["trials"],
    ">top-1": lambda row: f"{row['top1']:.3f}",
    ">top-5": lambda row: f"{row['top5']:.3f}",
    ">chance": lambda row: f"{row['chance']:.3f}",
    "held out": _held_out,
}

IMPORTANCE: Columns = {"feature": lambda row: row["feature"], ">importance": lambda row: f"{row['share']:.1%}"}

_MEASURED: Columns = {
    **_KEY,
    ">time": lambda row: show_seconds(row["seconds"]),
    ">GFLOP/s": lambda row: show_rate(row, row["seconds"]),
}

BEST: Columns = {
    **_MEASURED,
    ">gain": lambda row: show_factor(row["gain"]),
    ">trials": lambda row: row["trials"],
    "schedule": lambda row: show_schedule(row["schedule"]) + _remarks(row),
}

LOG: Columns = {
    "created (UTC)": lambda row: row["created"][:19],
    **_MEASURED,
    "status": lambda row: row["status"],
    "schedule": lambda row: show_schedule(row["schedule"]) + (f" ({row['detail']})" if row["detail"] else ""),
}

PLANS: Columns = {
    "model": lambda row: f"{row['name']} {row['shapes']}",
    "target": lambda row: row["target"],
    ">threads": lambda row: row["threads"],
    ">speedup": lambda row: show_factor(row["speedup"]),
    ">distance": lambda row: f"{row['distance']:.3g}",
    ">worst": lambda row: f"{row['worst']:.3g}",
    "front": lambda row: "*" * row["on_front"],
    "layers": lambda row: "; ".join(f"{n} {x}" for x, n in Counter(map(str, row["layers"].values())).most_common()),
}

CHANGES: Columns = {
    **_KEY,
    ">old": lambda row: show_seconds(row["old_seconds"]),
    ">new": lambda row: show_seconds(row["new_seconds"]),
    ">speedup": lambda row: show_factor(row["speedup"]),
    "change": lambda row: row["change"],
}

PROFILE: Columns = {
    ">share": lambda row: f"{row['share']:.1%}",
    ">time": lambda row: show_seconds(row["seconds"]),
    ">count": lambda row: row["count"],
    ">GFLOP/s": lambda row: f"{row['gflops']:.1f}",
    ">result": lambda row: show_bytes(row["result_bytes"]),
    ">workspace": lambda row: show_bytes(row["workspace_bytes"]),
    "schedule": lambda row: row["origin"],
    "workload": lambda row: row["workload"],
}

TARGETS: Columns = {
    "target": lambda row: row["target"],
    "backend": lambda row: row["backend"],
    "vectors": lambda row: (
        "{vector_unit}, {registers} x {vector_bits} bits".format_map(row) if row["registers"] else "-"
    ),
    ">L1 KiB": lambda row: row["l1_bytes"] // 1024,
    ">L2 KiB": lambda row: row["l2_bytes"] // 1024,
    ">L3 KiB": lambda row: row["l3_bytes"] // 1024,
    "runs here": lambda row: "host" if row["host"] else "yes" if row["runs_here"] else "no",
}
