import pytest
from helpers import TUNED, sql

import tilewright as tw
from tilewright.backends.cpu import CpuBackend
from tilewright.backends.cuda import CudaBackend


def move_to(db, target, version):
    """Make the records of `TUNED[1]` those of another target."""
    sql(db, "UPDATE keys SET target = ? WHERE workload = ?", target, TUNED[1])
    sql(
        db,
        "UPDATE promotions SET generator_version = ? WHERE key IN (SELECT key FROM keys WHERE target = ?)",
        version,
        target,
    )


@pytest.mark.parametrize(("cpu_moves", "gpu_moves"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_each_record_is_judged_by_its_own_backend(tuned_db, monkeypatch, cpu_moves, gpu_moves):
    move_to(tuned_db, "cuda-sm_90", 77)
    monkeypatch.setattr(CpuBackend, "version", CpuBackend.version + cpu_moves)
    monkeypatch.setattr(CudaBackend, "version", 77 + gpu_moves)
    assert list(tw.Database(tuned_db).best().stale) == [bool(cpu_moves), bool(gpu_moves)]


def test_records_of_a_plug_in_that_is_not_installed_can_be_queried_and_shared(tuned_db, tmp_path):
    move_to(tuned_db, "abacus-9", 77)
    database = tw.Database(tuned_db)
    assert list(database.best().stale) == [False, False]
    assert len(database.trials(target="abacus-9")) == 12
    assert database.export(tmp_path / "abacus.jsonl", target="Abacus-9") == 1
    with pytest.raises(tw.Error, match="abacus-8"):
        database.best(target="abacus-8")
    sql(tuned_db, "UPDATE promotions SET anchor_version = 0")
    assert database.best().stale.all()
