"""The passes, in order. None looks at the target, so a model's workloads are the same on every machine."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tilewright.ir.graph import Graph

from .passes.absorb_transposes import absorb_transposes
from .passes.assign_layouts import assign_layouts
from .passes.fix_weights import fix_weights
from .passes.fold_constants import fold_constants, fold_leftovers
from .passes.fold_requantising import fold_requantising
from .passes.fold_scales import fold_scales
from .passes.fuse_epilogues import fuse_epilogues
from .passes.fuse_loops import fuse_elementwise, fuse_loops
from .passes.fuse_rotations import fuse_rotations
from .passes.generalise import generalise
from .passes.group_weights import group_weights
from .passes.keep_narrow import keep_narrow
from .passes.multiply_codes import multiply_codes
from .passes.own_outputs import own_outputs
from .passes.read_planes import read_planes
from .passes.recognise_attention import recognise_attention
from .passes.recognise_rows import recognise_rows
from .passes.share_results import share_results
from .passes.share_weights import share_weights
from .passes.shorten_sums import shorten_sums
from .passes.simplify import simplify

Pass: TypeAlias = Callable[[Graph], Graph]

PASSES: Sequence[Pass] = (
    keep_narrow,  # It and the next two come before folding, which would turn quantised weights into floats.
    multiply_codes,
    group_weights,
    fold_constants,
    share_results,
    assign_layouts,  # Before fusion, which would bury the transposes that it moves.
    fuse_rotations,
    fuse_elementwise,  # A decomposed operator becomes one expression, in which the next two can find it.
    simplify,
    recognise_rows,
    recognise_attention,  # It starts from a softmax, and needs the scale and the mask outside any epilogue.
    fold_requantising,  # It needs all that leads up to a rounding in one expression, and not yet in an epilogue.
    fuse_epilogues,
    fold_scales,  # It works on whole epilogues.
    fuse_loops,  # Epilogues have had their pick, so the rest may now fuse with anything.
    fold_leftovers,  # Recognition has taken masks and transposes of constants out of larger nests.
    share_results,
    absorb_transposes,  # After folding, since a transposed constant needs no flag.
    read_planes,
    fix_weights,
    share_weights,  # It needs to know which weights are constant.
    shorten_sums,  # So does this.
    own_outputs,  # Any later pass would remove its copies again.
    generalise,  # The others compare the sizes of different nodes, which needs the graph's own symbols.
)

FUSING = PASSES[: PASSES.index(absorb_transposes)]
"""The passes after which a model's precision is lowered. Each layer then has its epilogue, and no flags yet."""
FINISHING = PASSES[len(FUSING) :]


def optimise(graph: Graph, passes: Sequence[Pass] = PASSES) -> Graph:
    for each in passes:
        graph = each(graph)
    return graph


def stages(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """The graph as it was read, and after each pass."""
    yield "reading", graph
    for each in PASSES:
        yield each.__name__, (graph := each(graph))
