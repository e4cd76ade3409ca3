import ast
import tomllib

import pytest
from helpers import ROOT, python

import tilewright as tw

LAYERS = [
    *("ir", "targets", "schedules", "codegen", "runtime", "backends", "measure", "costmodel", "database"),
    *("compiler", "language", "frontends", "tuner", "experiments", "api", "cli"),
]


def imports(folder):
    """The folders and the libraries that a folder's files import."""
    for path in (ROOT / folder).rglob("*.py"):
        depth = len(path.relative_to(ROOT / folder).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (not 0 < node.level <= depth or folder == "api"):
                first = (node.module or "").split(".")[0]
                yield "api" if node.level and first not in LAYERS else first


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_imports_only_from_those_above_it(folder):
    below = set(LAYERS[LAYERS.index(folder) + 1 :]) - ({"cli"} if folder == "api" else set())
    assert not below & set(imports(folder))


@pytest.mark.parametrize(("library", "folder"), [("optuna", "tuner"), ("sklearn", "costmodel")])
def test_a_heavy_library_has_one_importer(library, folder):
    assert [each for each in LAYERS if library in imports(each)] == [folder]


def test_every_source_folder_is_layered_and_installed():
    mapping = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS) == set(mapping.values())


def test_deploying_imports_nothing_that_only_tuning_needs(tuned_db):
    loaded = python(
        "import sys, numpy as np, tilewright as tw\n"
        f"kernel = tw.compile('matmul:24x40x32', db={str(tuned_db)!r}, threads=1, strict=True)\n"
        "kernel(np.ones((24, 32), 'f'), np.ones((32, 40), 'f')); kernel.explain(); print(*sys.modules)"
    ).split()
    assert "llvmlite" in loaded
    assert not {"optuna", "sklearn", "pandas", "matplotlib", "scipy"} & set(loaded)


def test_help_imports_neither_numpy_nor_llvm():
    assert not {"numpy", "llvmlite"} & set(python("import sys, tilewright.cli.main; print(*sys.modules)").split())


def test_the_public_names_load():
    assert tw.__all__ == ["Database", "DynamicModel", "Error", "Kernel", "Model", "compile", "jit", "take", "tune"]
    assert all(callable(getattr(tw, name)) for name in tw.__all__)
