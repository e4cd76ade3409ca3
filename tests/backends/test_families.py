import re

import numpy as np
import pytest
from helpers import ROOT, fixed_space

import tilewright as tw
from tilewright.backends.cpu import CpuBackend


@pytest.fixture
def outer(monkeypatch):
    """The family in the manual, put at the head of the table."""
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    names = {"__name__": __name__}
    exec(source, names)
    monkeypatch.setattr(CpuBackend, "families", (names["OUTER"], *CpuBackend.families))
    return names


def test_one_record_makes_a_family_that_compiles(outer):
    a, b = np.arange(9, dtype="f")[:, None], np.arange(41, dtype="f")[None]
    kernel = tw.compile("matmul:9x41x1")
    assert list(kernel.schedule) == ["lanes"] and (kernel(a, b) == a @ b).all()
    assert "microkernel" in tw.compile("matmul:9x41x2").schedule


def test_a_winner_of_another_family_is_not_borrowed(request, tmp_path):
    db = tmp_path / "tuning.db"
    tw.tune("matmul:9x41x1:relu", db=db, trials=0, threads=1, quiet=True)
    assert tw.compile("matmul:9x41x1", db=db, threads=1).origin == "predicted"
    request.getfixturevalue("outer")
    assert tw.compile("matmul:9x41x1", db=db, threads=1).origin == "default"


def test_the_search_gets_the_default_for_a_hint_from_another_family(outer):
    ours, theirs = fixed_space("matmul:9x41x1"), fixed_space("matmul:9x41x2")
    assert ours.nearest(theirs.default) == ours.default and theirs.nearest(ours.default) == theirs.default
