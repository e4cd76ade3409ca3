"""A program without its graph and its weights: the kernels, and the calls that join them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.backends.registry import backend_for
from tilewright.codegen.builder import Module
from tilewright.codegen.instructions import Instruction
from tilewright.codegen.machine import emit_object
from tilewright.codegen.program import generate_program
from tilewright.ir.errors import Error, UnsupportedError
from tilewright.targets.target import CpuTarget, Target

from .cache import cached
from .description import Description
from .lookup import Choice


@dataclass(frozen=True)
class Outline:
    description: Description
    target: Target
    choices: Sequence[Choice]
    """In the order of the kernels' numbers."""
    instructions: Sequence[Instruction]
    foreign: Sequence[str] = ()
    """The work that it leaves to another runtime."""

    def require_whole(self, purpose: str) -> None:
        if self.foreign:
            raise UnsupportedError(
                f"this model leaves {self.foreign[0]} to another runtime, so it cannot be {purpose}; "
                "compile it in each process that calls it"
            )

    @property
    def is_threaded(self) -> bool:
        return any(choice.schedule.threads > 1 for choice in self.choices)

    @cached_property
    def kernel_objects(self) -> list[bytes]:
        """Compile each kernel, or take it from the cache."""
        target = processor(self.target)

        def compiled(choice: Choice) -> bytes:
            def make() -> bytes:
                return backend_for(target).compile(choice.key.workload, choice.schedule, target).code

            return cached(f"{choice.key.workload} {choice.schedule!r} {target} {target.caches} {target.triple}", make)

        return list(map(compiled, self.choices))

    def entry_module(self, clock: int | None = None) -> Module:
        """The entry point. Given the id of a `clock`, it notes the time around each step."""
        target, about = processor(self.target), self.description
        return generate_program(target, self._arrays, self.instructions, clock, about.parameters, list(about.rooms))

    def entry_object(self, clock: int | None = None) -> bytes:
        target, about = processor(self.target), self.description
        identity = (
            f"{target} {target.triple} {self._arrays} {self.instructions} {clock} {about.parameters} {about.rooms}"
        )
        return cached(identity, lambda: emit_object([str(self.entry_module(clock))], target))

    @property
    def _arrays(self) -> int:
        return len(self.description.inputs) + len(self.description.written)


def processor(target: Target) -> CpuTarget:
    if not isinstance(target, CpuTarget):
        raise Error(
            f"only code for a CPU is exported for C; call it from Python, or see it for {target} with --emit asm"
        )
    return target
