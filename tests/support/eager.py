"""What the tests of the PyTorch front end share."""

from helpers import optional

torch = optional("torch")
nn, F = torch.nn, torch.nn.functional


def compiled(module, **options):
    return torch.compile(module, backend="tilewright", options={"fallback": False, "threads": 1} | options)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5, equal_nan=True)


def agree(cases, *inputs, **tolerances):
    """Compiles all the cases as one graph, and compares each one's values, type and strides with eager PyTorch's."""
    functions = list(cases.values())

    def every(*given):
        return [function(*given) for function in functions]

    ours, theirs = (dict(zip(cases, run(*inputs), strict=True)) for run in (compiled(every), every))
    torch.testing.assert_close(ours, theirs, equal_nan=True, check_stride=True, **tolerances)
