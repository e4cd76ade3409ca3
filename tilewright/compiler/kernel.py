"""A compiled kernel: the callable that `tilewright.compile` returns for one workload."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.backends.registry import backend_for
from tilewright.database.files import PathLike
from tilewright.ir.dtypes import Array
from tilewright.ir.sizes import known_ends, value_of
from tilewright.runtime.buffers import aligned_copy

from .export import export_kernel
from .lookup import Choice
from .staleness import is_stale


class Kernel(ABC):
    """One workload, compiled. Call it with its inputs, by position or by name. Threads may share it."""

    def __init__(self, choice: Choice, constants: Mapping[str, Array]) -> None:
        self._choice, self._workload, self._target = choice, choice.key.workload, choice.key.setting.target
        self._artifact = backend_for(self._target).compile(self._workload, choice.schedule, self._target)
        self._constants = {name: aligned_copy(self._artifact.prepare(name, x)) for name, x in constants.items()}
        self._inputs = [operand for operand in self._workload.inputs if not operand.constant]
        self._largest = known_ends(self._workload.symbols)

    @abstractmethod
    def __call__(self, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Compute the result, into `out` if it is given, and return it."""

    @property
    def workload(self) -> str:
        """The canonical spec."""
        return str(self._workload)

    @property
    def schedule(self) -> dict[str, Any]:
        return self._choice.schedule.knobs()

    @property
    def origin(self) -> str:
        """Where the schedule came from: `tuned`, `borrowed`, `predicted`, `default` or `given`."""
        return self._choice.origin

    @property
    def code_hash(self) -> str:
        """The SHA-256 of the kernel's object code, as the tuning database records it."""
        return self._artifact.code_hash

    @property
    def workspace_bytes(self) -> int:
        """For a range, what the top of it needs, or the largest call so far if it is open."""
        return value_of(self._artifact.workspace_bytes, self._largest)

    def explain(self) -> str:
        """The workload, its schedule, and where that came from."""
        return explain(self._choice, self.workspace_bytes, self.code_hash)

    def export(self, path: PathLike, shared: bool = False) -> list[Path]:
        """Write `PATH.o`, or if `shared` `PATH.so`, and `PATH.h`. The last part of the path names the function."""
        stem = Path(path).expanduser()
        return export_kernel(self._choice, self._constants, self._artifact.workspace_bytes, stem, shared)

    def __repr__(self) -> str:
        return f"<tilewright.Kernel {self.workload} ({self.origin})>"


def explain(choice: Choice, workspace_bytes: int, code_hash: str | None) -> str:
    """`code_hash` is that of the kernel's own object, if one was made."""
    lines = {"for": str(choice.key.setting), "schedule": str(choice.schedule), "source": choice.explanation}
    record = choice.record
    if record and choice.origin != "predicted" and is_stale(record):
        lines["stale"] = "it was measured under another generator; the next campaign re-times it"
    elif record and code_hash and not choice.is_miss and record["code_hash"] != code_hash:
        lines["stale"] = "this LLVM compiles it to other code than was measured"
    workspace = f"{value_of(workspace_bytes, known_ends(choice.key.workload.symbols)):,} bytes of workspace"
    lines |= {"code": f"{code_hash}, with {workspace}"} if code_hash else {"memory": workspace}
    return "\n".join([str(choice.key.workload), *(f"  {name + ':':10}{text}" for name, text in lines.items())])
