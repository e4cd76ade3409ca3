"""What the author of a backend or of a target needs. docs/backends.md is the guide.

`tilewright.backends.conformance` holds the checks that every backend must pass.
"""

from ..ir.attention import Attention
from ..ir.conv2d import Conv2d
from ..ir.errors import DeviceError, ScheduleError, TargetError, UnsupportedError
from ..ir.matmul import Matmul
from ..ir.operand import Operand
from ..ir.workload import Workload
from ..schedules.choices import choice_space
from ..schedules.knobs import Knobs
from ..schedules.menu import Menu
from ..schedules.space import Space
from ..targets.instructions import Instruction, VectorUnit, portable_instructions
from ..targets.target import Architecture, Caches, CpuTarget, Target
from .protocols import Artifact, Backend, Buffer, Device, Executable, Launch, Timer

__all__ = [
    "Architecture",
    "Artifact",
    "Attention",
    "Backend",
    "Buffer",
    "Caches",
    "Conv2d",
    "CpuTarget",
    "Device",
    "DeviceError",
    "Executable",
    "Instruction",
    "Knobs",
    "Launch",
    "Matmul",
    "Menu",
    "Operand",
    "ScheduleError",
    "Space",
    "Target",
    "TargetError",
    "Timer",
    "UnsupportedError",
    "VectorUnit",
    "Workload",
    "choice_space",
    "portable_instructions",
]
