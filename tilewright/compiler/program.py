"""A graph, scheduled and placed in memory: all that is needed to run it or to export it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tilewright.backends.registry import space_for
from tilewright.codegen.instructions import Copy, Draw, HostCall, Instruction, KernelCall, Location, Measurement, While
from tilewright.codegen.program import HEADER_BYTES
from tilewright.ir.control import Entropy, Foreign, Measure, Repeat
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Graph, Node
from tilewright.ir.operand import Role
from tilewright.ir.rooms import rooms_for, widest
from tilewright.ir.sizes import least
from tilewright.ir.weight_format import WeightFormat
from tilewright.ir.workload import Workload
from tilewright.schedules.key import Key, Setting
from tilewright.schedules.menu import format_of
from tilewright.schedules.storage import Packing

from .arena import Lifetime, lay_out, peak_bytes
from .buffers import Buffers, Move, Spare
from .description import Description, KernelDescription
from .lookup import Choice
from .outline import Outline


@dataclass(frozen=True)
class Constant:
    node: Node
    packing: Packing | None
    format: WeightFormat | None = field(default=None, compare=False)
    """That of the packed weights, if they have one."""

    @property
    def nbytes(self) -> int:
        return self.packing.nbytes if self.packing else self.node.nbytes

    def make(self, zeros: Array | None = None) -> Array:
        """Give its bytes as kernels read them. They are written over `zeros`, if that is given."""
        assert self.node.value is not None
        if self.packing:
            return self.packing.apply(self.node.value, zeros)
        if zeros is None:
            return self.node.value.view("u1")
        zeros[:] = self.node.value.view("u1")
        return zeros


def keys_of(graph: Graph, setting: Setting, is_cache_given: bool) -> dict[Workload, Key]:
    """Return each workload's key.

    Unless the user gave a cache mode, constant weights count as cold if together they exceed the last cache.
    """
    weights = {node.inputs[1] for node in graph.steps if node.workload and _has_fixed_weights(node.workload)}
    is_cold = not is_cache_given and sum(node.nbytes for node in weights) > setting.target.caches.l3
    keys = {}
    for node in graph.steps:
        if workload := node.workload:
            cache = "cold" if is_cold and _has_fixed_weights(workload) else setting.cache
            keys[workload] = Key(workload, replace(setting, cache=cache, threads=node.threads or setting.threads))
    return keys


def _has_fixed_weights(workload: Workload) -> bool:
    return any(operand.constant and operand.role is Role.WEIGHTS for operand in workload.inputs)


def _in_place(graph: Graph) -> dict[str, str]:
    """The outputs that may lie where an input does: their kernels allow that, and nothing else reads the input."""
    if graph.measures:  # A call that runs out of room starts again, and needs its inputs as they were.
        return {}
    names, pairs = {tensor.node: name for name, tensor in graph.inputs.items()}, {}
    for name, tensor in graph.outputs.items():
        node = tensor.node
        if node.workload and (operand := node.workload.overwritable):
            old = node.named[operand.name]
            if old in names and graph.users[old] == node.inputs.count(old) == 1:
                pairs[name] = names[old]
    return pairs


class Program:
    """A graph's instructions, its constants and its arena. The graph must have been through `own_outputs`."""

    def __init__(
        self, graph: Graph, choices: Mapping[Workload, Choice], setting: Setting, notes: Sequence[str] = ()
    ) -> None:
        self.graph = graph
        self.choices = choices
        self.setting = setting
        self.notes = notes
        self.steps = graph.steps
        self._plans = {workload: space_for(each.key).plan(each.schedule) for workload, each in choices.items()}
        arrays = (*graph.inputs.values(), *graph.outputs.values())
        self._places = {tensor.node: Location("argument", number) for number, tensor in enumerate(arrays)}

        self._rooms = rooms_for(graph.measures)
        self._buffers = Buffers(graph, self._places)

        # The arena holds the intermediate results, and the kernels' workspaces, which are keyed by their times.
        self._tensors = {
            name: replace(life, nbytes=widest(life.nbytes, self._rooms))
            for name, life in self._buffers.lifetimes.items()
        }
        workspaces: dict[Hashable, Lifetime] = {
            time: Lifetime(time, time, widest(self.workspace_of(node), self._rooms))
            for time, node in enumerate(graph.nodes)
            if node.is_step
        }
        self.arena = lay_out(self._tensors, workspaces)

        self.constants: dict[Constant, int] = {}
        self.foreign: list[Foreign] = []
        """The calls to Python, by their numbers."""
        self.instructions = self._instructions()

    @property
    def workspace_bytes(self) -> int:
        return HEADER_BYTES + self.arena.nbytes

    @property
    def live_bytes(self) -> int:
        """The most bytes that intermediate results take at one time."""
        return peak_bytes(self._tensors)

    def workspace_of(self, node: Node) -> int:
        return node.sized(self._plans[node.workload].workspace_bytes) if node.workload else 0

    @cached_property
    def outline(self) -> Outline:
        description = Description(
            machine=self.setting.machine,
            inputs=[tensor.operand(name) for name, tensor in self.graph.inputs.items()],
            outputs=[tensor.operand(name) for name, tensor in self.graph.outputs.items()],
            checks=[check.message for check in self.graph.checks],
            kernels=list(map(self._describe, self.choices)),
            steps=[self._kernels[node.workload][0] for node in self.steps if node.workload],
            workspace_bytes=self.workspace_bytes,
            live_bytes=self.live_bytes,
            constant_bytes=sum(each.nbytes for each in self.constants),
            notes=self.notes,
            in_place=_in_place(self.graph),
            rooms=self._rooms,
            updated=list(self.graph.updates),
            complex_inputs=[name for name, x in self.graph.inputs.items() if x.is_complex],
            complex_outputs=[name for name, x in self.graph.outputs.items() if x.is_complex],
        )
        foreign = [each.label for each in self.foreign]
        return Outline(description, self.setting.target, list(self.choices.values()), self.instructions, foreign)

    def _describe(self, workload: Workload) -> KernelDescription:
        """Its sizes are in the graph's symbols. Where its calls differ in size, the bytes are those of the first."""
        choice = self.choices[workload]
        users = [node for node in self.steps if node.workload == workload]
        return KernelDescription(
            workload=str(workload),
            cache=choice.key.setting.cache,
            origin=choice.origin,
            explanation=choice.explanation,
            schedule=str(choice.schedule),
            knobs=choice.schedule.knobs(),
            flops=sum(node.sized(workload.flops) * self.graph.runs(node) for node in users) // len(users),
            result_bytes=users[0].nbytes,
            workspace_bytes=self.workspace_of(users[0]),
        )

    @cached_property
    def _kernels(self) -> dict[Workload, tuple[int, Mapping[str, Packing]]]:
        return {x: (number, self._plans[x].packings(x.operands)) for number, x in enumerate(self.choices)}

    def _instructions(self) -> list[Instruction]:
        order, bodies = self.graph.order, [list[Instruction]()]
        for time, node in enumerate(order.nodes):
            bodies += [[] for _ in range(len(order.loops_around(node)) + 1 - len(bodies))]
            bodies[-1] += map(self._copy, self._buffers.moves.get(node, ()))
            if isinstance(node.workload, Repeat):
                body = bodies.pop()
                bodies[-1].append(While(self._place(node.inputs[0]), body))
            elif instruction := self._instruction(time, node):
                bodies[-1].append(instruction)
        return [*bodies[0], *map(self._copy, self._buffers.last_moves)]

    def _copy(self, move: Move) -> Copy:
        return Copy(self._place(move.source), self._place(move.destination), move.nbytes)

    def _instruction(self, time: int, node: Node) -> Instruction | None:
        match node.workload:
            case Measure(symbol=symbol):
                return Measurement(self._place(node.inputs[0]), symbol, self._rooms[symbol], self._checks[node])
            case Entropy(is_repeatable=is_repeatable):
                return Draw(self._place(node), is_repeatable)
            case Foreign() as call:
                self.foreign.append(call)
                sizes = [size for each in call.operands for size in each.shape]
                return HostCall(len(self.foreign) - 1, list(map(self._place, (*node.inputs, node))), sizes)
        return self._call(time, node) if node.is_step else None

    def _call(self, time: int, node: Node) -> KernelCall:
        assert node.workload
        number, packings = self._kernels[node.workload]
        weight_format = format_of(self._plans[node.workload])
        operands = [
            self._place(each, packings.get(name), weight_format if each is node.weights else None)
            for name, each in node.named.items()
        ]
        arguments = [*operands, self._place(node), Location("arena", self.arena.offsets[time])]
        results = None if least(node.size) > 0 else node.size
        return KernelCall(number, arguments, self._checks.get(node, 0), node.sizes, results)

    def _place(self, array: Node | Spare, packing: Packing | None = None, form: WeightFormat | None = None) -> Location:
        if isinstance(array, Spare):
            return Location("arena", self.arena.offsets[array])
        owner = self._buffers.owner(array)
        if owner.value is not None:
            return Location("constant", self.constants.setdefault(Constant(owner, packing, form), len(self.constants)))
        return self._places.get(owner) or Location("arena", self.arena.offsets[owner])

    @cached_property
    def _checks(self) -> dict[Node, int]:
        """The number of each check, from 1. Of two with one node, the first counts."""
        return {each.failed: number for number, each in reversed(list(enumerate(self.graph.checks, 1)))}
