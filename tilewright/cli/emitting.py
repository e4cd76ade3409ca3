"""What `tilewright compile` writes for people to read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright._export import Exported, describe_programs, kernel_facts
from tilewright.compiler.driver import Compiler
from tilewright.compiler.export import export_text, write_beside
from tilewright.compiler.pipeline import stages
from tilewright.frontends.models import Shapes, is_model, open_model, shapes_for
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.spec import parse_spec


def read_graph(source: str, shapes: Shapes, constants: Mapping[str, Any], compiler: Compiler) -> Graph:
    if is_model(source):
        opened = open_model(source, constants=constants, reading=compiler.reading)
        return opened.specialise(shapes_for([opened], shapes))
    workload = parse_spec(source)
    inputs = {each.name: Tensor.input(each.shape, each.dtype) for each in workload.inputs}
    return Graph(inputs, {"out": Tensor(Node.of(workload, *(x.node for x in inputs.values())), workload.output.shape)})


def graph(
    source: str, shapes: Shapes, constants: Mapping[str, Any], compiler: Compiler, passes: bool, output: Path | None
) -> Exported:
    read = read_graph(source, shapes, constants, compiler)
    if not is_model(source):
        compiler.precision.refuse_without_model()
    if passes:
        model = compiler.plannable(read)
        plan, calibration, _ = compiler.precision.decide(model, compiler.strict)
        lowered = model.lowered(plan, calibration) or read
        listing = "\n\n".join(f"; after {name}\n{each}" for name, each in stages(lowered))
    else:
        listing = str(compiler.optimised(read).graph)
    if output is None:
        print(listing)
    return Exported([write_beside(output, ".graph", f"{listing}\n".encode())] if output else [], [], {"model": source})


def text(
    source: str, shapes: Shapes, constants: Mapping[str, Any], compiler: Compiler, form: str, output: Path
) -> Exported:
    """The code as `llvm` IR or as `asm`."""
    target = compiler.setting.target
    if is_model(source):
        program = compiler.program(read_graph(source, shapes, constants, compiler))
        written = export_text(list(program.choices.values()), target, form, output, program.outline)
        return Exported(written, *describe_programs(source, [program]))
    choice = compiler.choose(source, shapes)
    note = f"{choice.key.workload} ({choice.origin}): {choice.schedule}"
    return Exported(export_text([choice], target, form, output), [note], kernel_facts(choice))
