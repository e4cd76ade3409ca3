import pytest

from tilewright.compiler.program import Program


@pytest.fixture(autouse=True)
def inference(library):
    torch = library("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def built(monkeypatch):
    """The workloads of each model that is compiled."""
    models, build = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda self, *x: (models.append(list(map(str, x[1]))), build(self, *x))[1])
    return models
