"""The shape files of benchdnn, oneDNN's benchmark: problems, and flags that apply to all the problems after them."""

import re
from dataclasses import replace

from tilewright.ir.errors import SpecError, quote

from ...tally import SkippedError, Tally
from .problems import PROBLEM, Context, problem_call

_NAMED_PROBLEM = re.compile(rf"(?P<problem>{PROBLEM})_*(?:n(?P<name>.*))?", re.IGNORECASE)
_WORD = re.compile(r'(?:[^\s"]|"[^"]*")+')
_PRODUCT_DRIVERS = ("matmul", "conv", "ip")
_OTHER_DRIVERS = (
    *("binary", "bnorm", "brgemm", "concat", "deconv", "eltwise", "gnorm", "graph", "lnorm", "lrn", "pool", "prelu"),
    *("reduction", "reorder", "resampling", "rnn", "shuffle", "softmax", "sum", "zeropad"),
)


def is_line(line: str) -> bool:
    return bool(re.match(r"--[a-z]", line) or _NAMED_PROBLEM.fullmatch(line.split()[0]))


class Reader:
    """Reads the lines of one file, and remembers its flags from one line to the next."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._context = Context()
        self._is_backward = False
        self.other_driver: str | None = None
        """The driver in force, if its problems are not products. They are skipped, whatever they look like."""

    def read_line(self, line: str) -> None:
        for word in _WORD.findall(line.removesuffix("\\")):
            if word.startswith("--"):
                self._read_flag(word)
            else:
                self._read_problem(word)

    def _read_problem(self, word: str) -> None:
        # A name may end in the number of times that the problem occurs, as in n"qkv*6".
        repeats = re.search(r'\*([0-9]{1,9})"?$', word)
        count = int(repeats[1]) if repeats else 1
        match = _NAMED_PROBLEM.fullmatch(word)
        try:
            if self.other_driver:
                raise SkippedError(f"benchdnn's problems for --{self.other_driver}")
            if not match:
                raise SpecError(f"{quote(word)} is not a benchdnn problem")
            if self._is_backward:
                raise SkippedError("backward problems")
            if count == 0:
                raise SkippedError("problems that occur 0 times")
            call = problem_call(match["problem"], self._context)
        except SkippedError as skipped:
            self._tally.skip(str(skipped), count or 1)
        else:
            name = re.sub(r"\*[0-9]{1,9}$", "", (match["name"] or "").strip('"'))
            is_stated = repeats is not None or call.repeats > 1
            self._tally.add(call.workload, count * call.repeats if is_stated else None, name)

    def _read_flag(self, word: str) -> None:
        flag, _, value = word.removeprefix("--").partition("=")
        if flag in _PRODUCT_DRIVERS or flag in _OTHER_DRIVERS:
            self.other_driver = flag if flag in _OTHER_DRIVERS else None
        elif flag == "reset":
            self._context, self._is_backward = Context(), False
        elif (context := _with_flag(self._context, flag, value)) is None:
            self._tally.skip(f"benchdnn's flag {word[:60]}")
        elif "," in value:
            raise SpecError(f"{quote(word)} lists alternatives; give one value")
        else:
            self._context = context
            if flag == "dir":
                self._is_backward = value.upper().startswith("BWD")


def _with_flag(context: Context, flag: str, value: str) -> Context | None:
    """The context after a flag, or None if the flag is not one that is read."""
    match flag.replace("_", "-"):
        case "dt" | "cfg":
            # The types of the source, weights and result. --dt joins them with colons, and the older --cfg does not.
            types: list[str] = value.split(":") if flag == "dt" else re.findall(r"[a-z]+[0-9]+", value)
            source, weights, *_ = (*types, "", "")
            return replace(
                context,
                source=replace(context.source, dtype=source or "f32"),
                weights=replace(context.weights, dtype=weights),
            )
        case "stag":
            return replace(context, source=replace(context.source, tag=value))
        case "wtag":
            return replace(context, weights=replace(context.weights, tag=value))
        case "dtag":
            return replace(context, result=replace(context.result, tag=value))
        case "dir":
            return replace(context, has_bias=value.upper() == "FWD_B")
        case "bia-dt":
            return replace(context, has_bias=value not in ("undef", ""))
        case "bia-mask":
            return replace(context, bias_mask=value)
        case "attr-post-ops":
            return replace(context, post_ops=value)
        case "mb" if re.fullmatch(r"[0-9]{1,10}(?:,[0-9]+)*", value):
            return replace(context, images=int(value.partition(",")[0]))
    return None
