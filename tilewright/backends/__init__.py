"""What the author of a backend or of a target needs. docs/backends.md is the guide.

`tilewright.backends.conformance` holds the checks that every backend must pass.
"""

from tilewright.ir.attention import Attention
from tilewright.ir.conv2d import Conv2d
from tilewright.ir.errors import DeviceError, ScheduleError, TargetError, UnsupportedError
from tilewright.ir.matmul import Matmul
from tilewright.ir.operand import Operand
from tilewright.ir.workload import Workload
from tilewright.schedules.choices import choice_space
from tilewright.schedules.knobs import Knobs
from tilewright.schedules.menu import Menu
from tilewright.schedules.space import Space
from tilewright.targets.instructions import Instruction, VectorUnit, portable_instructions
from tilewright.targets.target import Architecture, Caches, CpuTarget, Target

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
