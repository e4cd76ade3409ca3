import re

from helpers import ROOT, python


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
