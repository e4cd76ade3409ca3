"""What `tilewright compile` writes. Each function gives the row that describes its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright._compile import Compiler, build
from tilewright.compiler.export import export_program, export_text, write_beside
from tilewright.compiler.pipeline import optimise, stages
from tilewright.frontends.models import Shapes, is_model, open_model, shapes_for
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.spec import parse_spec
from tilewright.ir.units import show_bytes

from .output import note

_TEXT = ("llvm", "asm")


def read_graph(source: str, shapes: Shapes, constants: Mapping[str, Any]) -> Graph:
    if is_model(source):
        opened = open_model(source, constants=constants)
        return opened.specialise(shapes_for([opened], shapes))
    workload = parse_spec(source)
    inputs = {each.name: Tensor.input(each.shape, each.dtype) for each in workload.inputs}
    return Graph(inputs, {"out": Tensor(Node.of(workload, *(x.node for x in inputs.values())), workload.output.shape)})


def graph(
    source: str, shapes: Shapes, constants: Mapping[str, Any], compiler: Compiler, passes: bool, output: Path | None
) -> dict[str, Any]:
    read = read_graph(source, shapes, constants)
    text = (
        "\n\n".join(f"; after {name}\n{each}" for name, each in stages(read))
        if passes
        else str(compiler.allowance.graph(optimise(read)))
    )
    if output is None:
        print(text)
    return {"model": source, "files": [str(write_beside(output, ".graph", f"{text}\n".encode()))] if output else []}


def kernel(
    source: str, shapes: Shapes, constants: Mapping[str, Any], compiler: Compiler, form: str, output: Path
) -> dict[str, Any]:
    choice = compiler.choose(source, shapes)
    if form in _TEXT:
        written = export_text([choice], compiler.setting.target, form, output)
        note(f"{choice.key.workload} ({choice.origin}): {choice.schedule}")
    else:
        compiled = build(choice, constants)
        written = compiled.export(output, shared=form == "shared")
        for line in compiled.explain().splitlines():
            note(line)
    row = {"workload": str(choice.key.workload), "origin": choice.origin, "schedule": choice.schedule.knobs()}
    return row | {"files": list(map(str, written))}


def model(
    source: str, shapes: Shapes, constants: Mapping[str, Any], compiler: Compiler, form: str, output: Path
) -> dict[str, Any]:
    program = compiler.program(read_graph(source, shapes, constants))
    if form in _TEXT:
        written = export_text(list(program.choices.values()), compiler.setting.target, form, output, program)
    else:
        written = export_program(program, output, shared=form == "shared")
    misses = [choice for choice in program.choices.values() if choice.is_miss]
    for choice in misses:
        note(f"{choice.key.workload}: {choice.explanation}")
    workspace = show_bytes(program.workspace_bytes)
    note(f"{source}: {len(program.choices)} kernels, {len(misses)} missed; {workspace} of workspace")
    row = {"model": source, "kernels": len(program.choices), "misses": len(misses)}
    return row | {"workspace_bytes": program.workspace_bytes, "files": list(map(str, written))}
