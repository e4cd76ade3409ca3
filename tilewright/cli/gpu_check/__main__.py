"""The order of the checks, the most valuable first: `python -m tilewright.cli.gpu_check --help`."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tilewright.backends.conformance import SPECS
from tilewright.ir.errors import Error
from tilewright.ir.units import parse_duration

from .report import Report
from .session import Session

SHAPES = (
    "matmul:4096x4096x4096",
    "matmul:4096x4096x4096:bf16",
    "matmul:128x768x768:const:bias:relu",
    "matmul:1024x1024x1024:int8:tb",
    "matmul:128x3072x768:const:bias:gelu",
    "matmul:16x1536x384:const:bias",
)
LONG_SUMS = ("matmul:2048x2048x8192:f16", "matmul:2048x2048x8192:fast")
"""These show whether real tensor cores keep the error bound that was derived for them."""
SAMPLES = 3
"""The random schedules that are verified for each workload."""

SHORT_SECONDS, LONG_SECONDS = 30, 90
"""A check that takes longer has hung. The long ones compute large references, or import PyTorch."""
SHORTEST_CAMPAIGN = 5
CAMPAIGN_OVERHEAD = 5
"""The seconds that a campaign takes beyond its budget, to start and to read its trials back."""

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def main(
    folder: Annotated[Path, typer.Argument(help="For report.md, and for tuning.db with the trials.")],
    time: Annotated[str, typer.Option(help="The budget of the whole check.")] = "9m",
    target: Annotated[str | None, typer.Option(help="[default: the newest that the GPU runs]")] = None,
    verify: Annotated[list[str] | None, typer.Option(help="A spec to verify. [default: one of each kind]")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A spec to time and tune. [default: six products]")] = None,
    trials: Annotated[int | None, typer.Option(help="The most for each shape. [default: as many as fit]")] = None,
) -> None:
    """Verify, time and tune kernels on this machine's GPU. The exit status is 1 if any check failed."""
    report = Report(folder / "report.md")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with closing(Session(report, parse_duration(time), partial(print, flush=True))) as session:
            _check_everything(session, target, verify, shape or SHAPES, trials, str(folder / "tuning.db"))
    except (Error, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
    report.is_finished = True
    report.write()
    print(f"{report.verdict} The report is {report.path}")
    raise typer.Exit(1 if report.failures else 0)


def _check_everything(
    session: Session,
    wanted: str | None,
    specs: Sequence[str] | None,
    shapes: Sequence[str],
    trials: int | None,
    db: str,
) -> None:
    session.begin("The machine", until=1)
    session.run("packages", SHORT_SECONDS, "machine.packages")
    session.run("LLVM", SHORT_SECONDS, "machine.llvm")
    target = session.run("GPU", LONG_SECONDS, "machine.gpu", wanted).finding.value
    if not isinstance(target, str):
        return
    session.run("libdevice", SHORT_SECONDS, "machine.libdevice")
    session.run("cuBLAS", SHORT_SECONDS, "machine.cublas")

    session.begin("Default schedules against the reference", until=0.25)
    for spec in specs or (*SPECS, *LONG_SUMS):
        session.run(spec, LONG_SECONDS if spec in LONG_SUMS else SHORT_SECONDS, "kernels.verify", target, spec, 0)

    session.begin("Default schedules against cuBLAS", until=0.45)
    session.run("timer", SHORT_SECONDS, "kernels.timer", target)
    contests = {spec: session.run(spec, LONG_SECONDS, "speed.compare", target, spec, None) for spec in shapes}

    session.begin("Calls from Python", until=0.55)
    session.run("backend protocol", SHORT_SECONDS, "kernels.protocol", target)
    session.run("a whole model", LONG_SECONDS, "calls.model", target, db)
    session.run("edge values", LONG_SECONDS, "calls.edge_values", target, db)
    session.run("a user's kernel", SHORT_SECONDS, "calls.own_kernel", target, db)
    session.run("PyTorch's tensors", LONG_SECONDS, "against_pytorch.device_arrays", target, db)
    session.run("a fused layer through torch.compile", LONG_SECONDS, "against_pytorch.fused_layer", target, db)
    session.run("attention through torch.compile", LONG_SECONDS, "against_pytorch.attention", target, db)

    session.begin("Random schedules against the reference", until=0.65)
    for spec in specs or SPECS:
        session.run(spec, SHORT_SECONDS, "kernels.verify", target, spec, SAMPLES)

    session.begin("Tuned schedules against cuBLAS", until=1)
    for done, (spec, contest) in enumerate(contests.items()):
        # The tuned schedule's contest will take about as long as the default's did.
        spare = session.seconds_left / (len(contests) - done) - CAMPAIGN_OVERHEAD - 1.5 * contest.seconds
        if spare < SHORTEST_CAMPAIGN:
            session.skip(f"tune {spec}", "no time was left")
            continue
        campaign = session.run(f"tune {spec}", spare + SHORT_SECONDS, "speed.tune", target, spec, db, spare, trials)
        if fastest := campaign.finding.value:
            session.run(spec, LONG_SECONDS, "speed.compare", target, spec, fastest)


if __name__ == "__main__":
    app()
