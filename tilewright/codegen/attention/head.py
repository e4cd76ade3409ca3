"""Where one head of an attention lies in each operand, and which keys its queries see."""

from tilewright.ir.dtypes import INT64
from tilewright.ir.operand import Operand, Role
from tilewright.ir.sizes import least
from tilewright.schedules.attention.plan import AttentionPlan

from ..kernel import Frame
from ..values import Index, Pointer, Value, maximum, minimum


class Head:
    """The head of queries with this number. Heads are numbered through the whole batch."""

    def __init__(self, plan: AttentionPlan, frame: Frame, number: Index) -> None:
        self._plan, self._frame, self._number = plan, frame, number
        attention = plan.attention
        q, k, v = attention.inputs[:3]
        self.keys = frame.size(attention.keys)
        self.q = self._start(q)
        self.k = self._start(k, attention.group)
        self.v = self._start(v, attention.group)
        self.mask = next((self._start(each) for each in attention.inputs if each.role is Role.MASK), None)
        self.out = self._start(attention.output)
        self.query_stride = attention.depth * (attention.heads if attention.bshd else 1)
        self.key_stride = attention.depth * (attention.key_heads if attention.bshd else 1)
        self.past: Index = 0
        """How many keys come before the first query's own."""
        if attention.past:
            given = (frame.pointer("past", INT64) + number // attention.heads).load()
            self.past = minimum(maximum(given, 0 - frame.size(attention.queries)), self.keys)

    def keys_seen(self, queries: Index) -> Index:
        """How many keys the first `queries` queries see between them. No later key is read."""
        if not self._plan.attention.hides_the_future:
            return self.keys
        return maximum(minimum(self.past + queries, self.keys), 0)

    def inverse(self, total: Value) -> Value:
        """The factor that turns sums into means. With no keys at all the sums are zero, and stay so."""
        if least(self._plan.attention.keys) == 0:
            total = (self._frame.fn.index(self.keys) > 0).select(total, 1.0)
        return total.like(1.0) / total

    def _start(self, operand: Operand, group: int = 1) -> Pointer:
        """`group` heads of queries share one head of the operand. A mask may be broadcast over the batch or heads."""
        attention, dtype, frame = self._plan.attention, self._plan.dtype, self._frame
        home = operand.name if operand.dtype == dtype else f"{operand.name}_wide"
        sides = zip((1, 1, *operand.shape)[-4:], (0, 0, *operand.strides)[-4:], strict=True)
        strides = [frame.size(stride) if size != 1 else 0 for size, stride in sides]
        head_axis = 2 if attention.bshd and operand.role is not Role.MASK else 1
        batch, head = self._number // attention.heads, self._number % attention.heads
        return frame.pointer(home, dtype) + batch * strides[0] + head // group * strides[head_axis]
