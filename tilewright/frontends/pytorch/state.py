"""Refusing code that keeps state from one call to the next, since a compiled model has none.

A change to a tensor in place shows in the captured graph. An assignment such as `self.total = self.total + x` does
not, so it is looked for here. Assigning alone is no reason to refuse, because many modules fill a cache on their
first call. What matters is whether a second call computes the same function as the first.
"""

import functools
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from tilewright.ir.errors import Error, UnsupportedError

from .capture import limited, trace
from .tensors import blank_like, is_dense_on_cpu

_PLAIN = (bool, int, float, str, type(None))
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class Snapshot:
    """What each container that can be reached from an object holds: its attributes, its lists, its closures."""

    def __init__(self, root: object) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        waiting, seen = list[Any]([root]), set[int]()
        while waiting:
            if id(each := waiting.pop()) not in seen and not isinstance(each, _PLAIN):
                seen.add(id(each))
                if isinstance(each, dict | list | set | deque | CellType):
                    self._containers.append((each, _contents(each)))
                if _is_users_function(each):
                    self._containers.append((each.__globals__, _contents(each.__globals__)))
                waiting += _reachable(each)

    def is_current(self, is_same: Callable[[Any, Any], bool]) -> bool:
        return all(_match(before, _contents(container), is_same) for container, before in self._containers)

    def restore(self) -> None:
        for container, before in self._containers:
            if not _match(before, _contents(container), _is_identical):
                _refill(container, before)


@contextmanager
def restoring(root: object) -> Iterator[Snapshot]:
    """Undoes the assignments that tracing makes, which would leave fake tensors in the user's module."""
    snapshot = Snapshot(root)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def refuse_state(name: str, function: Any, tensors: Sequence[Any]) -> None:
    """Raises `UnsupportedError` if a call of this module, which returns a list of tensors, affects the next one."""
    if _keeps_state(function, tensors):
        raise UnsupportedError(
            f"{name} keeps state from one call to the next, and a compiled model cannot; "
            "pass the state in and return it, or use torch.compile"
        )


def _keeps_state(function: Any, tensors: Sequence[Any]) -> bool:
    scripted = (each for each in function.modules() if isinstance(each, torch.jit.ScriptModule))
    if any(hasattr(each, "forward") and each.inlined_graph.findAllNodes("prim::SetAttr") for each in scripted):
        return True
    count, keeps_changing = len(tensors), False

    def twice(*given: Any) -> list[Any]:
        nonlocal keeps_changing
        first = limited(function)(*given[:count])
        if at_start.is_current(_is_identical):
            return []
        after_first = Snapshot(function)
        second = limited(function)(*given[count:])
        keeps_changing = not after_first.is_current(_is_equal_if_plain)
        return [*first, *second]

    with restoring(function) as at_start:
        try:
            module = trace(twice, [*map(blank_like, tensors), *map(blank_like, tensors)])
        except Error:
            raise
        except Exception:  # Only Dynamo can read this code, or nothing can. Capturing it will tell which.
            return False
    inputs, results = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
    if not results:
        return False
    meanings: dict[Hashable, int] = {}
    first = _numbered(module, inputs[:count], results[: len(results) // 2], meanings)
    second = _numbered(module, inputs[count:], results[len(results) // 2 :], meanings)
    return keeps_changing or first != second


def _numbered(module: Any, inputs: Sequence[Any], results: Sequence[Any], meanings: dict[Hashable, int]) -> list[int]:
    """A number for each result. Results that are computed from their inputs in the same way get the same number."""
    numbers: dict[Any, int] = {}
    for node in module.graph.nodes:
        meaning: Hashable
        if node in inputs:
            meaning = "input", inputs.index(node)
        elif node.op == "get_attr":
            meaning = _constant_meaning(getattr(module, node.target))
        else:
            arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: f"%{numbers[each]}")
            meaning = node.target, repr(arguments)
        numbers[node] = meanings.setdefault(meaning, len(meanings))
    return [numbers[each] for each in results]


def _constant_meaning(constant: Any) -> Hashable:
    """Each call makes its literal tensors anew, so those are known by their values. Weights are known by identity."""
    if type(constant) is not torch.Tensor or not is_dense_on_cpu(constant):
        return id(constant)
    return constant.shape, constant.dtype, hash(constant.flatten().clone().view(torch.uint8).numpy().tobytes())


def _reachable(each: Any) -> list[Any]:
    """The objects that may hold state on behalf of this one."""
    if isinstance(each, dict | list | tuple | set | deque | CellType):
        return _contents(each)
    if isinstance(each, FunctionType):
        names = each.__code__.co_names if _is_users_function(each) else ()
        return [*(each.__closure__ or ()), *map(each.__globals__.get, names)]
    if isinstance(each, MethodType):
        return [each.__self__, each.__func__]
    if isinstance(each, functools.partial):
        return [each.func, each.args, each.keywords]
    if isinstance(each, torch.nn.Module):
        return [vars(each), *(vars(base).get("forward") for base in type(each).__mro__)]
    is_standard = type(each).__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(each, torch.Tensor | type | ModuleType) or (is_standard and not isinstance(each, SimpleNamespace)):
        return []
    return [getattr(each, "__dict__", None)]


def _is_users_function(each: Any) -> bool:
    """The globals of libraries are left alone, since they hold registries that must not be rolled back."""
    return isinstance(each, FunctionType) and not each.__code__.co_filename.startswith(_LIBRARIES)


def _contents(container: Any) -> list[Any]:
    """A dictionary gives its keys and its values in turn."""
    if isinstance(container, CellType):
        try:
            return [container.cell_contents]
        except ValueError:  # The variable has not been assigned yet.
            return []
    return [each for item in container.items() for each in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, CellType):
        container.cell_contents = contents[0] if contents else None
    elif isinstance(container, dict):
        items = dict(zip(contents[::2], contents[1::2], strict=True))
        for key in container.keys() - items.keys():
            del container[key]
        for key, value in items.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _match(before: list[Any], after: list[Any], is_same: Callable[[Any, Any], bool]) -> bool:
    return len(before) == len(after) and all(map(is_same, before, after))


def _is_identical(old: object, new: object) -> bool:
    return old is new


def _is_equal_if_plain(old: object, new: object) -> bool:
    """A number that changes on every call, such as a counter, may steer some later call."""
    return not isinstance(old, _PLAIN) or (isinstance(new, _PLAIN) and old == new)
