"""The nodes of a graph: flat arrays, and the workloads that give them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .control import Control
from .dtypes import Array, DType, stored_dtype_of
from .errors import GraphError
from .operand import Operand, Role
from .sizes import Dim, greatest, least, value_of
from .workload import Workload

MAX_BYTES = 2**46


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A flat array: an input, a constant with a `value`, or the result of a `workload` on other nodes."""

    size: int
    dtype: DType
    workload: Workload | None = None
    inputs: tuple["Node", ...] = ()
    value: Array | None = None
    sizes: tuple[Dim, ...] = ()
    """The values of a generic workload's symbols. Until the last pass there are none: workloads use the graph's own."""
    threads: int | None = None
    """The most threads for this step, if a plan gives it fewer than the model has. It is set after the passes."""

    def __post_init__(self) -> None:
        if least(self.nbytes) > MAX_BYTES:
            raise GraphError(f"an array of {self.size:,} elements is too large for any machine's memory")
        wanted = [(self.sized(each.size), each.dtype) for each in self.workload.inputs] if self.workload else []
        if (given := [(each.size, each.dtype) for each in self.inputs]) != wanted:
            listed = ", ".join(f"{size} of {dtype}" for size, dtype in given)
            raise GraphError(f"{self.workload} cannot take {listed or 'nothing'}")

    @staticmethod
    def of(workload: Workload, *inputs: "Node") -> "Node":
        return Node(workload.output.size, workload.output.dtype, workload, inputs)

    @staticmethod
    def constant(array: Array) -> "Node":
        if (dtype := stored_dtype_of(array)) is None:
            raise GraphError(f"arrays of {array.dtype} are not supported")
        return Node(array.size, dtype, value=np.require(array, dtype.numpy, ["C", "A"]).reshape(-1))

    @property
    def is_step(self) -> bool:
        """Whether a kernel computes it."""
        return self.workload is not None and not isinstance(self.workload, Control)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def sized(self, size: Dim) -> Dim:
        """Express a size of its workload in the graph's symbols."""
        if not self.sizes or not self.workload:
            return size
        return value_of(size, {each.name: x for each, x in zip(self.workload.symbols, self.sizes, strict=True)})

    @property
    def weights(self) -> "Node | None":
        """The input that its workload multiplies by, if it has one."""
        operands = self.workload.inputs if self.workload else ()
        return next((node for x, node in zip(operands, self.inputs, strict=True) if x.role is Role.WEIGHTS), None)

    @property
    def named(self) -> dict[str, "Node"]:
        """Its inputs, by their operands' names."""
        return {
            x.name: node for x, node in zip(self.workload.inputs if self.workload else (), self.inputs, strict=True)
        }


@dataclass(frozen=True)
class Tensor:
    node: Node
    shape: tuple[int, ...]
    is_complex: bool = False
    """For a graph's input or result: whether callers see its last axis, of two parts, as one complex number."""

    def __post_init__(self) -> None:
        if math.prod(self.shape) != self.node.size or min(map(greatest, self.shape), default=0) < 0:
            raise GraphError(f"{self.node.size} elements cannot have the shape {self.shape}")

    @staticmethod
    def input(shape: Sequence[int], dtype: DType) -> "Tensor":
        return Tensor(Node(math.prod(shape), dtype), tuple(shape))

    @staticmethod
    def constant(array: Array) -> "Tensor":
        return Tensor(Node.constant(array), array.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def operand(self, name: str) -> Operand:
        return Operand(name, self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def ancestry(roots: Iterable[Node], is_known: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Each node once, after its inputs. It keeps its own stack, since a graph may be thousands deep."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen and not is_known(node):
            seen.add(node)
            stack += [(node, True), *((each, False) for each in reversed(node.inputs))]
