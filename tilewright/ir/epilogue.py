"""The values that an epilogue reads. An epilogue is the elementwise expression that finishes each sum."""

from .dtypes import DType
from .expr import Expr, loads
from .operand import Operand, Role

SUM = "sum"
"""The name of the finished sum of products."""

EXTRA_ROLES = (Role.BIAS, Role.RESIDUAL, Role.ROW, Role.SCALAR)
MAX_EXTRAS = 9
"""The most inputs of one role that an epilogue can have."""


def extra(role: Role, dtype: DType, number: int = 1) -> Expr:
    """An epilogue's input. The first of a role is named after the role, and the others are numbered: `bias2`."""
    name = role.value if number == 1 else f"{role.value}{number}"
    return Expr("load", (), dtype, Operand(name, (), dtype, role=role))


def extras_of(epilogue: Expr) -> list[Expr]:
    """Its inputs other than the sum, in the order in which it first reads them."""
    return [each for each in loads(epilogue) if each.operand.role in EXTRA_ROLES]
