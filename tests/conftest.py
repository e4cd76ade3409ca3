import gc
import os
import shutil

import pytest
from forked_cli import remember_the_environment
from helpers import TUNED, optional

import tilewright as tw


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise go through all of PyTorch's and JAX's objects.


@pytest.fixture(autouse=True)
def private_default_database(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("TILEWRIGHT_DB", str(tmp_path / "default.db"))
    monkeypatch.delenv("TILEWRIGHT_RECORD_MISSES", raising=False)
    remember_the_environment()


@pytest.fixture(scope="session")
def _campaign(tmp_path_factory):
    path = tmp_path_factory.mktemp("campaign") / "tuned.db"
    tw.tune(TUNED, db=path, trials=12, threads=1, quiet=True)
    return path


@pytest.fixture
def tuned_db(_campaign, tmp_path):
    """A database of its own in which the workloads of `TUNED` have 12 real trials each, on one thread."""
    return shutil.copy(_campaign, tmp_path / "tuned.db")


@pytest.fixture
def library():
    return optional


@pytest.fixture
def tool():
    """Finds a program. Without it a user's test is skipped, but CI fails."""

    def find(name):
        if path := shutil.which(name):
            return path
        return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find
