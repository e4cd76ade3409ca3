import pytest
import typer
from helpers import cli

import tilewright as tw
from tilewright.cli.main import app

WORDS = {"--format": ("json", "csv"), "--emit": ("asm", "llvm")}


def commands(command):
    for each in getattr(command, "commands", {}).values():
        yield from commands(each) if hasattr(each, "commands") else [each]


def test_every_option_that_takes_one_value_refuses_two_and_accepts_one_twice():
    tried = set()
    for command in commands(typer.main.get_command(app)):
        needed = [word for x in command.params if x.required for word in ["-o"] * ("-o" in x.opts) + ["21"]]
        # Whatever follows a program's name is that program's, so the name goes last.
        program = [needed.pop(0)] if command.name in ("record", "run") else []
        for option in command.params:
            flag = option.opts[-1]
            if flag.startswith("-") and not option.is_flag:
                first, second = WORDS.get(flag, ("21", "22"))
                command.make_context(command.name, [*needed, flag, first, f"{flag}={first}", *program])
                different = [flag, first, *needed, f"{option.opts[-1]}={second}", *program]
                if option.multiple:
                    assert list(command.make_context(command.name, different).params[option.name]) == [first, second]
                else:
                    with pytest.raises(tw.Error, match=f"{flag} takes one value, but was given .*{first}.*{second}"):
                        command.make_context(command.name, different)
                    tried.add((command.name, flag))
    assert {("tune", "--target"), ("compile", "--emit"), ("export", "--output"), ("worker", "--host")} <= tried


def test_a_flag_and_its_opposite_are_refused():
    assert "contradict" in cli("report", "-o", "page.html", "--bench", "--no-bench", status=2).stderr
