"""Writing by index, sorting, windows and pooling give what eager PyTorch gives."""

import pytest
from eager import F, agree, compiled, torch

import tilewright as tw


def assigned(x, where, values):
    x = x.clone()
    x[where] = values
    return x


@pytest.mark.thorough
def test_scatters_and_assignments():
    torch.manual_seed(0)
    x, places, rows = torch.randn(4, 5, 3), torch.randint(5, (3, 7, 2)), torch.tensor([3, -4, 3])
    source, mask = torch.randn(4, 8, 3), torch.arange(20).reshape(4, 5) % 7 == 0
    cases = {
        "scatter": lambda x, places, source, *_: x.scatter(1, places, source),
        "value": lambda x, places, *_: x.scatter(-2, places, 2.5),
        "add": lambda x, places, source, *_: x.scatter_add(1, places, source),
        "mean": lambda x, places, source, *_: x.scatter_reduce(1, places, source, "mean"),
        "amax": lambda x, places, source, *_: x.scatter_reduce(1, places, source, "amax", include_self=False),
        "index_add": lambda x, _, source, rows, __: x.index_add(1, rows.abs(), source[:, :3]),
        "accumulate": lambda x, _, source, rows, __: x.index_put((rows,), source[:3, :5], accumulate=True),
        "apart": lambda x, _, source, rows, __: assigned(x, (rows[:2], slice(None), rows[:2] % 3), source[0, :5, 0]),
        "mask": lambda x, *rest: assigned(x, rest[-1], 7.0),
        "masked rows": lambda x, _, source, __, mask: assigned(x, mask, source[0, :3]),
    }
    agree(cases, x, places, source, rows, mask)
    with pytest.raises(tw.Error, match="scatter is outside the range from 0 to 4"):
        compiled(cases["value"])(x, places - 1)


@pytest.mark.thorough
def test_sorting_windows_and_a_pooling_divisor():
    torch.manual_seed(0)
    x, special = torch.randn(2, 3, 300), torch.tensor([0.0, -0.0, float("nan"), float("inf"), -1, 1, -float("nan")])
    cases = {
        "sort": lambda x, _: x.sort(),
        "across": lambda x, _: x.bfloat16().round().sort(dim=1, descending=True, stable=True),
        "special": lambda _, special: [special.repeat(3).argsort(descending=x, stable=True) for x in (False, True)],
        "topk": lambda x, _: [x.topk(5), x.topk(2, 1, largest=False)],
        "unfold": lambda x, _: x.unfold(-1, 7, 3) * 2,
        "divisor": lambda x, _: F.avg_pool2d(x, 2, padding=1, ceil_mode=True, divisor_override=3),
    }
    agree(cases, x, special)
