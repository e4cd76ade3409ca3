"""BLAS libraries as the peers of routines."""

import pytest
from helpers import cli_json, key_of
from routines import every_form

from tilewright.backends.cpu import CpuDevice
from tilewright.experiments.peers.routines import routine_contestants
from tilewright.ir.routines import ROUTINES
from tilewright.measure.rig import Rig


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ROUTINES.values())
def test_cblas_is_called_rightly_in_every_form_that_it_has(kind):
    """A contestant is checked against the reference before it is given."""
    for form in (each for each in every_form(kind) if each["number"].letter in "sz"):
        key = key_of(str(kind(*(5, 7, 4)[: len(kind.sizes)], **form, leading=(9, 10, 11))))
        peers = list(routine_contestants(key.workload, 1, Rig(key, CpuDevice(key.setting.target))))
        only_conjugates = any(form.get(f"conj{x}") and not form[f"t{x}"] for x in "ab") and kind.operator != "gemv"
        assert ("OpenBLAS" in [peer.name for peer in peers]) != only_conjugates


@pytest.mark.thorough
def test_bench_times_a_routine_beside_blas():
    (row,) = cli_json("bench", "trsm:40x24:c64:ta:conja:ldb=32", "--threads", 1, "--rounds", 3)
    assert row["peers"]["OpenBLAS"] > 0 and row["speedup"] > 0
