"""Sizes that PyTorch lets vary are symbols, so one compilation serves them all."""

import numpy as np
import pytest
from eager import F, close, nn, torch
from helpers import python

import tilewright as tw

OPTIONS = {"fallback": False, "threads": 1}


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.places = nn.Linear(8, 8), nn.Parameter(torch.randn(20, 8))

    def forward(self, x, mask):
        h = (self.layer(x) + self.places[: x.shape[1]])[:, None]
        return F.scaled_dot_product_attention(h, h, h, mask[:, None, None]).sum(2) / x.shape[1]


def inputs(batch, tokens):
    return torch.randn(batch, tokens, 8), torch.randn(batch, tokens)


def test_dynamic_sizes_compile_once(built):
    module = Pooled()
    run = torch.compile(module, backend="tilewright", dynamic=True, options=OPTIONS)
    for sizes in ((3, 5), (2, 20), (7, 2), (4, 4)):
        close(run(*(given := inputs(*sizes))), module(*given))
    assert len(built) == 1


def test_the_dynamic_dimensions_of_an_exported_program_are_ranges(built):
    module, both = Pooled(), {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=16)}
    model = tw.compile(torch.export.export(module, inputs(3, 5), dynamic_shapes=[both, both]), threads=1)
    for sizes in ((3, 5), (1, 16), (9, 1)):
        given = inputs(*sizes)
        np.testing.assert_allclose(model(*(x.numpy() for x in given)), module(*given), atol=1e-5)
    with pytest.raises(tw.Error, match=r"x .*from 1 to 16"):
        model(*(x.numpy() for x in inputs(2, 17)))
    assert len(built) == 1


@pytest.mark.thorough
def test_derived_dimensions_and_a_narrower_range():
    class Pairs(nn.Module):
        def forward(self, x, y):
            return x.view(-1, 2).sum(1) + y[1:]

    half = torch.export.Dim("half", max=50)
    program = torch.export.export(Pairs(), (torch.ones(8), torch.ones(5)), dynamic_shapes=[[2 * half], [half + 1]])
    x, y = torch.randn(14), torch.randn(8)
    for shapes in (None, {"x": (14,), "y": (8,)}):
        model = tw.compile(program, shapes=shapes, threads=1)
        np.testing.assert_allclose(model(x.numpy(), y.numpy()), Pairs()(x, y), atol=1e-6)
    with pytest.raises(tw.Error, match="was exported for"):
        tw.compile(program, shapes={"x": (200,), "y": (101,)})


@pytest.mark.thorough
def test_a_module_takes_ranges_unless_its_code_branches_on_them():
    module, tokens = Pooled(), range(1, 21)
    model = tw.compile(module, inputs=inputs(2, 5), shapes={"x": (2, tokens, 8), "mask": (2, tokens)}, threads=1)
    given = inputs(2, 11)
    np.testing.assert_allclose(model(*(x.numpy() for x in given)), module(*given), atol=1e-5)
    with pytest.raises(tw.Error, match="range"):
        tw.compile(lambda x: x + 1 if x.shape[0] < 9 else x - 1, inputs=torch.ones(4), shapes={"x": (tokens,)})


def test_threads_follow_pytorch_and_a_winner_for_the_default_number_is_found(tmp_path, capsys):
    layer, x, before = nn.Linear(8, 16), torch.ones(4, 8), torch.get_num_threads()
    tw.tune(layer, inputs=x, db=tmp_path / "t.db", trials=1, quiet=True)
    run = torch.compile(layer, backend="tilewright", options={"db": tmp_path / "t.db", "strict": True, "explain": True})
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            close(run(x), layer(x))
            assert f", {count} thread" in capsys.readouterr().err
    finally:
        torch.set_num_threads(before)


@pytest.mark.thorough
def test_tasks_run_on_pytorchs_own_threads_and_a_forked_child_does_without_them():
    script = """if True:
        import os, numpy as np, torch
        torch.set_num_threads(3)
        layer, x = torch.nn.Linear(512, 512).requires_grad_(False), torch.randn(256, 512)
        run, wanted = torch.compile(layer, backend="tilewright"), layer(x).numpy()
        (x.repeat(8, 1) + 1).sum()
        before = set(os.listdir("/proc/self/task"))
        run(x)
        alive = set(os.listdir("/proc/self/task"))
        agrees = lambda: np.allclose(run(x).numpy(), wanted, atol=1e-4)
        if not (child := os.fork()):
            os._exit(not (agrees() and len(os.listdir("/proc/self/task")) == 3))
        print(agrees(), len(alive - before) < 2, os.waitpid(child, 0)[1])
    """
    assert python(script) == "True True 0\n"


def test_a_tensor_that_serves_as_an_example_also_serves_in_a_call():
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.arange(6, dtype=dtype, requires_grad=True)
        assert tw.compile(nn.ReLU(), inputs=(x,), threads=1)(x).astype(float).tolist() == [0, 1, 2, 3, 4, 5]
