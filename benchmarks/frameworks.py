"""Times the front ends and the kernel language against what their users have, on one core: `frameworks.py DB`."""

import copy
import os
import runpy
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # XLA has no other dependable way to use one thread.

import jax  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import torch._inductor.config  # noqa: E402
import transformers  # noqa: E402
from torch import nn  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.experiments.contest import take_turns  # noqa: E402
from tilewright.measure.timing import timed  # noqa: E402
from tilewright.measure.verdict import relative_time  # noqa: E402

OPTIONS = {"db": sys.argv[1], "threads": 1}
KERNELS = runpy.run_path(str(Path(__file__).parents[1] / "examples/kernels.py"))


def compare(name: str, ours: Callable[[], Any], **peers: Callable[[], Any]) -> None:
    own = np.asarray(ours())
    error = max(np.abs(own - np.asarray(peer())).max() for peer in peers.values()) / np.abs(own).max()
    assert error < 1e-4, f"{name} differs by {error}"
    samples = take_turns([(key, timed(run)) for key, run in {"ours": ours, **peers}.items()], 1, 21)
    ratios = ", ".join(f"{relative_time(samples[peer], samples['ours']):.2f}x {peer}" for peer in peers)
    print(f"{name}: {statistics.median(samples['ours']) * 1e3:.3f} ms, {ratios}; differs by {error:.0e}", flush=True)


def through_torch(module: nn.Module) -> dict[str, Any]:
    """The module under `torch.compile`, once for each way in which its weights may be checked before a call."""
    shared = copy.deepcopy(module.eval()).share_memory()
    ways = {"checked": (module, False), "checked in shared memory": (shared, False), "frozen": (module, True)}
    return {
        f"weights {way}": torch.compile(each, backend="tilewright", options=OPTIONS | {"fallback": False, "frozen": on})
        for way, (each, on) in ways.items()
    }


def perceptron() -> None:
    module = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(1024, 1024), nn.ReLU())))
    # These are copies, since a live array over a weight would make Tilewright read it on every call.
    layers = [(each.weight.numpy().T.copy(), each.bias.numpy().copy()) for each in module[::2]]
    x = torch.randn(256, 1024)

    @jax.jit
    def in_jax(x: Any) -> Any:
        for w, b in layers:
            x = jax.nn.relu(x @ w + b)
        return x

    on_device, for_inductor = jax.numpy.asarray(x.numpy()), copy.deepcopy(module)
    inductor, frozen = torch.compile(for_inductor), torch.compile(lambda x: for_inductor(x))
    with torch._inductor.config.patch(freezing=True):
        frozen(x)
    for way, ours in through_torch(module).items():
        compare(
            f"The paper's MLP, {way}",
            partial(ours, x),
            Inductor=lambda: inductor(x),
            frozen_Inductor=lambda: frozen(x),
            XLA=lambda: in_jax(on_device).block_until_ready(),
        )


def networks() -> None:
    resnet = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    for name, module, x in (
        ("BERT-base, 128 tokens", transformers.BertModel(transformers.BertConfig()), torch.randint(30000, (1, 128))),
        ("ResNet-18", transformers.ResNetModel(resnet), torch.randn(1, 3, 224, 224)),
    ):
        for way, ours in through_torch(module).items():
            compare(f"{name}, {way}", lambda: ours(x)[0], eager=lambda: module(x)[0])  # noqa: B023


def kernels() -> None:
    a, b, x = (np.random.default_rng(0).standard_normal(shape, "f") for shape in [(512, 512)] * 2 + [(1024, 1000)])
    tw.tune("matmul:512x512x512", trials=32, quiet=True, **OPTIONS)
    for name, inputs in (("matmul", (a, b)), ("softmax", (x,))):
        tw.tune(KERNELS[name], inputs=inputs, trials=32, quiet=True, **OPTIONS)
    built_in, matmul = (
        tw.compile("matmul:512x512x512", **OPTIONS),
        tw.compile(KERNELS["matmul"], inputs=(a, b), **OPTIONS),
    )
    softmax = tw.compile(KERNELS["softmax"], inputs=x, **OPTIONS)
    compare("The example matmul, 512x512x512", lambda: matmul(a, b), built_in=lambda: built_in(a, b))
    compare("The example softmax, 1024x1000", lambda: softmax(x), NumPy=lambda: KERNELS["numpy_softmax"](x))


torch.set_num_threads(1)
torch.set_grad_enabled(False)
kernels()
perceptron()
networks()
