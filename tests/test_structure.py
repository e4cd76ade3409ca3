import ast
import re
import tomllib

import pytest
from helpers import ROOT, python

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


def test_every_link_in_the_manual_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, _, heading in (each.partition("#") for each in re.findall(r"\]\(([^)\s]+)\)", page.read_text())):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else []
            assert not heading or heading in (re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles), (
                heading
            )
