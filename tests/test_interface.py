"""What is public stays. interface.json lists it; after adding to it, run this file to list the additions too."""

import inspect
import json
from pathlib import Path

import typer

import tilewright as tw
from tilewright import backends, language
from tilewright._jit import Jitted
from tilewright.backends import conformance
from tilewright.cli.main import app
from tilewright.database import queries

RECORD = Path(__file__).with_name("interface.json")
# Of the other classes that a backend sees, only the constructor is public.
WITH_METHODS = {"Database", "DynamicModel", "Kernel", "Model", "Jitted", "Backend", "Buffer", "Device"}
MADE_FOR_YOU = WITH_METHODS - {"Database"} | {"Workload", "Menu"}


def parameters(function):
    """A positional one is listed with its place, and one that must be given once more, as a need."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name == "self":
            continue
        name = f"{place}:{each.name}" if each.kind <= each.POSITIONAL_OR_KEYWORD else each.name
        yield f"{name}={each.default!r}" if isinstance(each.default, int | float | str | None) else name
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"needs {each.name}"


def described(name, value):
    short = name.rpartition(".")[2]
    is_made = inspect.isclass(value) and value.__module__.startswith("tilewright") and not issubclass(value, Exception)
    yield name, list(parameters(value)) if inspect.isfunction(value) or (is_made and short not in MADE_FOR_YOU) else []
    for member, each in vars(value).items() if short in WITH_METHODS else ():
        if not member.startswith("_") or member == "__call__":
            yield from described(f"{name}.{member}", each)


def commands(name, command):
    flags = [each.opts if each.opts[0].startswith("-") else [each.name] for each in command.params]
    needed = [f"needs {each.name}" for each in command.params if each.required]
    yield name, [*(flag for each in flags for flag in each), *needed]
    for word, each in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", each)


def interface():
    found = dict(commands("$ tilewright", typer.main.get_command(app))) | dict(described("Jitted", Jitted))
    for module in (tw, language, backends, conformance):
        for name in module.__all__:
            found |= described(f"{module.__name__}.{name}", getattr(module, name))
    return found | {"fields of best": list(queries.BEST_COLUMNS), "fields of log": list(queries.LOG_COLUMNS)}


def broken(old, new):
    """What an old program could miss: a name, an argument, its place or its default; or a new need."""
    lost = [
        (name, part) for name in old for part in (None, *old[name]) if name not in new or part not in (None, *new[name])
    ]
    needed = [(name, part) for name in old.keys() & new.keys() for part in new[name] if part not in old[name]]
    return [each for each in lost if not str(each[1]).startswith("needs ")] + [
        x for x in needed if x[1].startswith("needs ")
    ]


def test_nothing_public_has_gone_and_all_that_is_new_is_listed():
    recorded = json.loads(RECORD.read_text())
    assert not broken(recorded, interface())
    assert recorded == interface(), "run `python tests/test_interface.py`"


def test_a_lost_name_a_lost_argument_and_a_new_need_each_count():
    old = {"f": ["0:x", "db=None"]}
    assert all(broken(old, new) for new in ({}, {"f": ["0:x"]}, {"f": [*old["f"], "y", "needs y"]}))
    assert not broken(old, {"f": [*old["f"], "y=1"], "g": []})


if __name__ == "__main__":
    assert not RECORD.exists() or not broken(json.loads(RECORD.read_text()), interface()), "this would break a program"
    lines = (f"  {json.dumps(name)}: {json.dumps(parts)}" for name, parts in interface().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
