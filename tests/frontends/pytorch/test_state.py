"""What was true when a graph was compiled is checked on every call."""

import contextlib
import copy
import ctypes
import gc
import warnings
import weakref

import numpy as np
import pytest
from eager import close, compiled, nn, torch

import tilewright as tw
from tilewright.frontends.pytorch import weights


def shared_with_numpy(layer):
    array = layer.weight.detach().numpy().copy()
    layer.weight = nn.Parameter(torch.from_numpy(array))
    return lambda: array


def flattened(layer):
    flat = torch.cat([layer.weight.flatten(), layer.bias])
    layer.weight.data = flat[: layer.weight.numel()].view_as(layer.weight)
    return lambda: flat.data[: layer.weight.numel()].view_as(layer.weight)


def kept(array):
    return lambda: array


def through_the_address(weight):
    return np.ctypeslib.as_array(ctypes.cast(weight.data_ptr(), ctypes.POINTER(ctypes.c_float)), weight.shape)


WAYS_IN = {
    "directly": lambda layer: lambda: layer.weight,
    "data": lambda layer: lambda: layer.weight.data,
    "a new array": lambda layer: lambda: layer.weight.detach().numpy(),
    "an old array": lambda layer: kept(layer.weight.detach().numpy()),
    "an old DLPack export": lambda layer: kept(torch.from_dlpack(layer.weight.detach())),
    "its address": lambda layer: lambda: through_the_address(layer.weight),
    "NumPy's own memory": shared_with_numpy,
    "shared memory": lambda layer: kept(layer.share_memory().weight.data),
    "a flat buffer": flattened,
}
"""Each prepares a layer, and gives a function that returns something through which its weight can be written."""


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_changed_element_is_noticed_however_it_is_written(mode):
    with mode():
        x = torch.ones(1, 96)
        for name, prepare in WAYS_IN.items():
            layer = nn.Linear(96, 192)
            writable, run = prepare(layer), compiled(layer)
            run(x), run(x)
            writable()[5, 7] += 100
            torch.testing.assert_close(run(x), layer(x), msg=f"a change through {name} was missed")


def test_a_change_that_one_graph_has_noticed_is_noticed_by_the_others():
    layer, x = nn.Linear(96, 192), torch.ones(1, 96)
    runs = [compiled(lambda x: layer(x)), compiled(lambda x: layer(x) + 0)]
    for _ in range(2):
        close([run(x) for run in runs], [layer(x)] * 2)
        layer.weight.data[3, 3] += 1


def test_a_weight_is_read_on_each_call_only_while_it_is_shared_and_not_frozen(monkeypatch):
    reads, checksum = [], weights.xxh3_128_digest
    monkeypatch.setattr(weights, "xxh3_128_digest", lambda memory: (reads.append(len(memory)), checksum(memory))[1])
    layer, x = nn.Linear(96, 192), torch.ones(1, 96)
    checked, frozen = compiled(layer), compiled(layer, frozen=True)

    def bytes_read(run):
        run(x), run(x), reads.clear(), run(x)
        return sum(size for size in reads if size != layer.bias.nbytes)  # A small weight is always read.

    assert bytes_read(checked) == 0
    array = layer.weight.detach().numpy()
    assert (bytes_read(checked), bytes_read(frozen)) == (array.nbytes, 0)
    with torch._inductor.config.patch(freezing=True):
        assert bytes_read(compiled(lambda x: layer(x))) == 0
    del array
    assert bytes_read(checked) == 0


def test_a_small_weight_is_watched_through_an_old_address():
    layer, x = nn.Linear(8, 8), torch.ones(1, 8)
    array, run = through_the_address(layer.weight), compiled(layer)
    run(x), run(x)
    array[5, 7] += 100
    close(run(x), layer(x))


@pytest.mark.parametrize("size", [8, 1 << 16])
def test_resizing_a_watched_weight_never_corrupts_it(size):
    weight = torch.zeros(size)
    watch = weights.Watch([weight], [0], is_frozen=False)
    with contextlib.suppress(RuntimeError):
        weight.untyped_storage().resize_(2 * weight.nbytes)
    assert weight.add_(1).sum() == size
    assert watch.changed([weight]) == [0]


@pytest.mark.thorough
def test_watching_leaves_a_module_usable_and_lets_it_die():
    layer, x = nn.Linear(96, 192), torch.ones(1, 96)
    address, run = layer.weight.data_ptr(), compiled(layer)
    run(x), run(x)
    close(copy.deepcopy(layer)(x), run(x))
    assert layer.weight.data_ptr() == address
    other = nn.Linear(96, 192)
    compiled(other)(x)
    storage = weakref.ref(other.weight.untyped_storage())
    del other
    gc.collect(), gc.collect()
    assert storage() is None


def test_inputs_are_checked_for_overlap_on_every_call():
    def bump(a, b):
        a.add_(1)
        return b * 2

    def views(memory, start):
        return memory[4:8], memory[start : start + 4]

    def two_storages(memory, start):
        return [torch.from_numpy(each.numpy()) for each in views(memory, start)]

    run = compiled(bump, fallback=True)
    for split in (views, two_storages):
        for start in range(9):
            ours, theirs = torch.zeros(12), torch.zeros(12)
            with warnings.catch_warnings(action="ignore" if 0 < start < 8 else "error", category=UserWarning):
                close((run(*split(ours, start)), ours), (bump(*split(theirs, start)), theirs))


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.total, self.calls, self.history, self.cache = step, nn.Buffer(torch.zeros(2)), 0, [], None

    def forward(self, x):
        return self.step(self, x)


def rebinds(module, x):
    module.total = module.total + x
    return module.total * 1


def adds_in_place(module, x):
    return module.total.add_(x) * 1


def counts(module, x):
    module.calls += 1
    return x * (module.calls > 5)


def appends(module, x):
    module.history.append(x)
    return sum(module.history)


def remembers_its_first_input(module, x):
    module.cache = x if module.cache is None else module.cache
    return x - module.cache


def fills_a_cache(module, x):
    module.cache = torch.arange(2.0).cos() if module.cache is None else module.cache
    module.last = x * module.cache * torch.tensor([2.0, 3.0])
    return module.last


@pytest.mark.parametrize("step", [rebinds, adds_in_place, counts, appends, remembers_its_first_input])
def test_a_module_that_keeps_state_is_refused_as_a_model_and_left_as_it_was(step):
    module = Stateful(step)
    with pytest.raises(tw.Error, match=r"torch\.compile"):
        tw.compile(module, inputs=torch.ones(2))
    assert (module.total.tolist(), module.calls, module.history, module.cache) == ([0, 0], 0, [], None)


def test_state_in_a_closure_or_in_torchscript_is_refused():
    total = 0

    def accumulate(x):
        nonlocal total
        total = total + x
        return total

    class Scripted(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(Scripted())
    for source in (accumulate, scripted):
        with pytest.raises(tw.Error, match="keeps state"):
            tw.compile(source, inputs=torch.ones(2))
    assert total == 0 == scripted.calls


def test_a_module_that_only_fills_a_cache_is_compiled():
    module, x = Stateful(fills_a_cache), torch.randn(2)
    model = tw.compile(module, inputs=x)
    assert module.cache is None
    close(torch.from_numpy(model(x)), module(x))


@pytest.mark.parametrize(("step", "compiles"), [(rebinds, 4), (adds_in_place, 1)])
def test_state_advances_under_torch_compile_without_compiling_on_every_call(step, compiles, built):
    run = compiled(Stateful(step))
    assert [run(torch.ones(2))[0].item() for _ in range(7)] == [1, 2, 3, 4, 5, 6, 7]
    assert len(built) == compiles


def test_a_batch_norm_that_is_training_updates_its_statistics_once_a_call():
    ours, theirs, x = nn.BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="eval"):
        close((compiled(ours, fallback=True)(x), ours.state_dict()), (theirs(x), theirs.state_dict()))
