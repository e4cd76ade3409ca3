"""The arguments and flags that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


_SOURCE = "A spec (matmul:64x64x64), suite:NAME, a shape list or log, a model (.onnx, .mlir), or FILE.py:KERNEL."

Sources = Annotated[list[str], Argument(metavar="SOURCE...", help=_SOURCE, show_default=False)]
AnySources = Annotated[list[str] | None, Argument(metavar="[SOURCE...]", help="Only these sources' workloads.")]

Db = Annotated[
    Path | None,
    Option("--db", metavar="FILE", help="The tuning database. [default: TILEWRIGHT_DB, or one in your data folder]"),
]
Target = Annotated[str | None, Option("--target", metavar="NAME", help="See `tilewright targets`. [default: host]")]
Threads = Annotated[int | None, Option("--threads", metavar="N", help="[default: the cores this process may use]")]
Cache = Annotated[
    str | None,
    Option("--cache", metavar="hot|cold", help="cold if weights come from memory on every call. [default: hot]"),
]
Objective = Annotated[
    str | None,
    Option("--objective", metavar="latency|memory", help="memory asks for the least workspace. [default: latency]"),
]
MaxWorkspace = Annotated[
    str | None, Option("--max-workspace", metavar="BYTES", help="A cap on scratch memory, such as 0, 64K or 2MiB.")
]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Also plot the result, as .png, .svg or .pdf.")]
Shape = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=1x128[:TYPE]",
        help="The shape of an input, or the value of a symbolic size. A model's may be a range, as in 1x1..512. "
        "A kernel's input is f32 unless a type follows.",
    ),
]
Constant = Annotated[
    list[str] | None,
    Option("--constant", metavar="NAME=FILE.npy", help="A const workload's weights, or an input of a model to fix."),
]
Fast = Annotated[bool, Option("--fast", help="Allow algorithms that round differently, such as Winograd's.")]
Blas = Annotated[bool, Option("--blas", help="Allow a product to be a call to NumPy's BLAS. It cannot be exported.")]
Fallback = Annotated[bool, Option("--fallback", help="Run the nodes of an ONNX model that we lack in ONNX Runtime.")]
Function = Annotated[
    str | None,
    Option("--function", metavar="NAME", help="The function of an MLIR module. [default: main, or the only one]"),
]
Precision = Annotated[
    str | None,
    Option("--precision", metavar="f32|bf16|int8|int4", help="Lower a model's products. [default: as its file says]"),
]
Samples = Annotated[
    list[str] | None,
    Option("--samples", metavar="FILE.npz...", help="Real inputs by name, or a folder of them, for scales and errors."),
]
Tolerance = Annotated[
    float | None,
    Option("--tolerance", metavar="0.05", help="How far a model's results may lie from the exact ones, as a share."),
]
Output = Annotated[Format, Option("--format", help="How to print the result.")]

OnlyOperator = Annotated[str | None, Option("--operator", metavar="NAME", help="Only this operator.")]
OnlyTarget = Annotated[str | None, Option("--target", metavar="NAME", help="Only this target.")]
OnlyThreads = Annotated[int | None, Option("--threads", metavar="N", help="Only this thread count.")]
OnlyCache = Annotated[str | None, Option("--cache", metavar="hot|cold", help="Only this cache mode.")]
OnlyObjective = Annotated[str | None, Option("--objective", metavar="latency|memory", help="Only this objective.")]
OnlyMaxWorkspace = Annotated[
    str | None, Option("--max-workspace", metavar="BYTES", help="Only winners for this cap, or trials within it.")
]
Since = Annotated[str | None, Option("--since", metavar="DATE", help="Only from this ISO date or time on.")]
Until = Annotated[str | None, Option("--until", metavar="DATE", help="Only up to this ISO date or time.")]
