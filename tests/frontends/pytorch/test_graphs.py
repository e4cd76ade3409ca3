import warnings
from pathlib import Path

import numpy as np
import pytest
from eager import F, agree, close, compiled, nn, torch

import tilewright as tw
from tilewright.frontends import limits
from tilewright.frontends.pytorch import version


def randomised(module):
    for name, buffer in module.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    return module.eval()


FUNCTIONS = {
    "arithmetic": lambda x, i: (x + i, 2 - x, x / 3, torch.add(x, x, alpha=2), x**2, x.abs() ** 0.5, 2**x, x % 0.7),
    "integers": lambda x, i: (i // -2, i / 2, i.float(), torch.div(i, -3, rounding_mode="trunc"), i & 1, ~(i > 1.5)),
    "activations": lambda x, i: [f(x) for f in (F.gelu, F.silu, F.elu, F.softplus, F.hardswish, F.leaky_relu, F.mish)],
    "selection": lambda x, i: (x.clamp(min=0), x.masked_fill(i == 1, -1), torch.where(x > 0, x, 0.5), x.triu(1)),
    "reductions": lambda x, i: (x.sum(), x.mean(0), x.var(1), x.amax(1, True), *x.max(0), x.argmin(), (i > 2).any(1)),
    "rows": lambda x, i: (x.softmax(0), x.log_softmax(1), x.cumsum(1), F.normalize(x), F.rms_norm(x, [6]), i.sum(0)),
    "shapes": lambda x, i: (x.t() + 1, torch.cat(x.split([1, 5], 1)[::-1], 1), x[1:, ::2] * 2, x.flip(0).repeat(2, 1)),
    "indexing": lambda x, i: (x[i[0]], x[:, i[1]], x[i, i], x.gather(1, i), F.embedding(i, x), x.index_select(1, i[0])),
    "making": lambda x, i: (torch.arange(1, 7) * x, torch.ones_like(x), F.pad(x, (1, -2, 0, 1), value=3), x.roll(2, 1)),
    "products": lambda x, i: (x @ x.t(), x @ x[0], torch.einsum("ab,cb->ca", x, x + 1), (x.double() @ x.double().t())),
    "halves": lambda x, i: (x.bfloat16() + 1, x.half().t() * 2, x.bfloat16().float().sum()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_agree_with_eager_pytorch(name, built):
    x, i = torch.randn(4, 6), torch.randint(4, (4, 6))
    close(compiled(FUNCTIONS[name])(x, i), FUNCTIONS[name](x, i))
    assert len(built) == 1


def test_layers_of_images_agree_in_either_memory_format():
    module = nn.Sequential(
        *(nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.ReLU6(inplace=True)),
        *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2), nn.GroupNorm(2, 6)),
        *(nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.InstanceNorm2d(6), nn.AdaptiveAvgPool2d(5)),
    )
    x, run = torch.randn(2, 4, 11, 12), compiled(randomised(module))
    for each in (x, x.contiguous(memory_format=torch.channels_last)):
        close(run(each), module(each))


@pytest.mark.parametrize("first", [False, True])
def test_transformer_layers_compile_whole_with_fused_attention(first, built):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=first, activation="gelu").eval()
    attention, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(2, 9, 32)
    masks = {"src_key_padding_mask": torch.arange(9) > torch.tensor([[8], [5]])} if first else {}
    close(compiled(layer)(x, **masks), layer(x, **masks))
    assert any(each.startswith("attention:2x4x9x8") for each in built[0])
    close(compiled(attention)(x, x, x), attention(x, x, x))
    model = tw.compile(layer, inputs={"src": x, **masks})
    close(torch.from_numpy(model(x, **masks)), layer(x, **masks))
    assert built[-1] == built[0]


def test_a_layer_norm_that_is_written_by_hand_becomes_one_kernel(built):
    def norms(x, y):
        variance, mean = torch.var_mean(y, -1, correction=0, keepdim=True)
        by_var = (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, correction=0, keepdim=True) + 1e-5)
        return by_var, (y - mean) * torch.rsqrt(variance + 1e-5)

    x, y = torch.randn(8, 32), torch.randn(4, 32) + 3
    close(compiled(norms)(x, y), norms(x, y))
    assert set(built[0]) == {"layernorm:8x32:const", "layernorm:4x32:const"}


def test_an_old_pytorch_gets_a_warning(monkeypatch):
    assert f"torch>={version.OLDEST}" in (Path(tw.__file__).parents[1] / "pyproject.toml").read_text()
    monkeypatch.setattr(version, "OLDEST", "99.0")
    with pytest.warns(UserWarning, match="supports PyTorch 99.0 and later"):
        compiled(lambda x: x + 1)(torch.ones(2))
    with pytest.warns(UserWarning, match="supports PyTorch 99.0 and later"):
        tw.compile(nn.ReLU(), inputs=(torch.ones(2),), threads=1)


def test_attention_is_causal_grouped_and_gives_zeros_to_a_query_that_sees_nothing():
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True), F.scaled_dot_product_attention(
            q, q, q, mask
        )

    inputs = torch.randn(1, 4, 8, 16), torch.randn(1, 2, 8, 16), torch.ones(8, 8, dtype=bool).tril(-1)
    close(compiled(attend)(*inputs), attend(*inputs))


@pytest.mark.thorough
def test_bert_and_resnet_from_hugging_face_compile_whole_and_share_their_tuning(library, built):
    hf = library("transformers")
    bert = hf.BertModel(
        hf.BertConfig(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64)
    )
    inputs = {
        "input_ids": torch.randint(50, (2, 12)),
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [7]])).long(),
    }
    resnet = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"))
    for module, given in ((bert.eval(), inputs), (randomised(resnet), {"pixel_values": torch.randn(1, 3, 32, 32)})):
        close(compiled(module)(**given).to_tuple(), module(**given).to_tuple())
        assert {each["workload"] for each in tw.compile(module, inputs=given).kernels()} == set(built[-2])
    with pytest.raises(tw.Error, match="embedding is outside"):
        compiled(bert)(**inputs | {"input_ids": -inputs["input_ids"]})


def test_weights_are_packed_once_and_every_kind_of_change_is_noticed(built):
    module, x = randomised(nn.Sequential(nn.Linear(80, 80), nn.BatchNorm1d(80))), torch.randn(3, 80)
    run, (linear, norm) = compiled(module), module
    run(x), run(x)
    assert built == [["matmul:3x80x80:const:bias"]]
    for change in (
        lambda: linear.weight[7, 7].add_(1),
        lambda: linear.weight.data.mul_(2),
        lambda: linear.bias.data[5].add_(1),
        lambda: setattr(linear.bias, "data", torch.randn(80)),
        lambda: norm.running_mean.add_(1),
        lambda: setattr(linear, "weight", nn.Parameter(torch.randn(80, 80))),
        *[lambda: linear.weight.add_(0.1)] * 6,
    ):
        change()
        close(run(x), module(x))
    assert len(built) == 10 and ":const" not in built[-1][0]


def test_modules_of_one_class_and_new_shapes_each_get_their_own_code():
    modules = [nn.Linear(5, 3) for _ in range(2)]
    runs = list(map(compiled, modules))
    with torch.inference_mode():
        for x in (torch.randn(rows, 5) for rows in (2, 3, 4, 2)):
            close([run(x) for run in runs], [module(x) for module in modules])


def test_what_cannot_be_compiled_stays_with_pytorch_and_is_reported(built):
    def mixed(x):
        y = (x @ x).t()
        return torch.cummax(y + 1, 0)[0].t() @ y + torch.lgamma(x), y

    x = torch.randn(5, 5)
    with pytest.warns(UserWarning, match=r"aten.cummax.*aten.lgamma"):
        close(compiled(mixed, fallback=True)(x), mixed(x))
    assert len(built) == 2
    with pytest.raises(tw.Error, match=r"fallback is off.*aten.cummax"):
        compiled(mixed)(x)
    with pytest.raises(tw.Error, match=r"aten.cummax.*aten.lgamma"):
        tw.compile(type("Sorts", (nn.Module,), {"forward": lambda _, x: mixed(x)})(), inputs=x)
    with pytest.raises(Exception, match="unknown option 'thread'"):
        compiled(mixed, thread=1)(x)


def test_gradients_stay_with_pytorch():
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="gradients"):
            compiled(module, fallback=True)(x).sum().backward()
        with pytest.raises(tw.Error, match="gradients"):
            compiled(module)(x)
    close(module.weight.grad, x.sum(0).expand(2, 4))


def test_changed_inputs_views_and_strides_behave_as_in_eager_pytorch():
    def changes(x, y):
        before = x * 2
        x[1:].add_(y.t()[1:])
        result = y.t() + 1
        return before, x[0], result, result[1]

    x, y = torch.randn(3, 4), torch.randn(4, 3)
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours, theirs = compiled(changes)(own := x.clone(), y), changes(x, y)
    close((own, *ours), (x, *theirs))
    assert [each.stride() for each in ours] == [each.stride() for each in theirs]
    assert ours[1].data_ptr() == own.data_ptr() and ours[3].data_ptr() == ours[2][1].data_ptr()


@pytest.mark.filterwarnings("ignore")
def test_modules_exported_programs_and_torchscript_are_sources_that_share_one_tuning(tmp_path):
    module, x = randomised(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())), torch.randn(1, 3, 6, 6)
    options = {"db": tmp_path / "t.db", "threads": 1, "strict": True}
    tw.tune(module, inputs=(x,), db=options["db"], threads=1, trials=1, quiet=True)
    for source, inputs in (
        (module, x.numpy()),
        (torch.export.export(module, (x,)), None),
        (torch.jit.trace(module, x), [x]),
    ):
        np.testing.assert_allclose(tw.compile(source, inputs=inputs, **options)(x.numpy()), module(x), atol=1e-5)
    close(compiled(module, **options)(x), module(x))


def test_dynamic_floats_pooling_with_channels_last_and_state_in_inference_mode():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.seen = nn.LayerNorm(4), nn.Buffer(torch.zeros(1000, 4))

        def forward(self, image, scale):
            self.seen[3] += self.norm(F.adaptive_avg_pool2d(image, 1).flatten()) * scale
            torch._dynamo.graph_break()
            return self.seen.sum(0)

    with torch.inference_mode():
        image, eager = torch.randn(1, 5, 5, 4).permute(0, 3, 1, 2), Counts()
        run = torch.compile(Counts(), backend="tilewright", dynamic=True, options={"fallback": False})
        for scale in (1.5, 2.5, 2.5):
            close(run(image, scale), eager(image, scale))


def test_gradients_that_only_reach_an_input_or_are_enabled_inside_are_kept():
    linear, x, total = nn.Linear(4, 2), torch.randn(3, 4), torch.zeros(3, 2)
    with pytest.warns(UserWarning, match="gradients"), torch.enable_grad():
        compiled(lambda x, total: (total.add_(linear(x)), x + 1)[1], fallback=True)(x, total)
    with pytest.warns(UserWarning, match="gradients"):
        assert compiled(torch.enable_grad()(lambda x: linear(x)), fallback=True)(x).requires_grad
    assert total.requires_grad


def test_results_have_the_strides_of_eager_pytorch():
    cases = {
        "roll": lambda x: torch.roll(x, 1, 2),
        "a view of a roll": lambda x: torch.roll(x, 1, 3)[:, 1:].transpose(0, 2),
        "a broadcast roll": lambda x: torch.roll(x, 2, 1)[:1].expand(3, -1, -1, -1),
        "pad": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        "triangle": lambda x: x.tril(),
        "stack": lambda x: torch.stack([x[0], x[1]]),
        "norm": lambda x: F.group_norm(x, 2),
        "shuffle": lambda x: F.pixel_shuffle(x, 2),
        "axes of size 1": lambda x: F.adaptive_avg_pool2d(x, 1),
    }
    agree(cases, torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last))


def test_learning_the_strides_changes_no_input_and_draws_no_random_number():
    def noisy(x):
        return x.add_(1) * 2 + torch.rand(3)

    results = []
    for run in (noisy, compiled(noisy, fallback=True)):
        torch.manual_seed(1)
        with warnings.catch_warnings(action="ignore"):
            results.append((run(x := torch.zeros(3)), x, torch.rand(1)))
    close(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_meta_tensors_stay_with_pytorch(mode):
    with mode(), pytest.warns(UserWarning, match="on the CPU"):
        y = compiled(lambda x: x.t() * 2, fallback=True)(torch.ones(2, 3, device="meta"))
    assert y.is_meta and y.shape == (3, 2)
    with mode(), pytest.raises(tw.Error, match="on the CPU"):
        tw.compile(lambda x: (x + 1, y + 1), inputs=torch.ones(2))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_python_float_compiles_at_most_twice(dynamic, built):
    def scaled(x, s):
        product = torch.baddbmm(x.log(), x.view(1, 5, 1), x.view(1, 1, 5), alpha=s + 1, beta=s)
        return x * s, x.bfloat16() / (s + 1), x.abs() ** s, x.clamp(max=-s), x.masked_fill(x > s, s), product

    x, run = torch.randn(5), torch.compile(scaled, backend="tilewright", dynamic=dynamic, options={"fallback": False})
    for s in (0.1, 2.5, -0.3, 0.5, 0.0):
        close(run(x, s), scaled(x, s))
    assert len(built) == 2


def test_a_float_that_an_operator_needs_at_compile_time_is_a_constant():
    def norm(x, s):
        return torch.linalg.vector_norm(x, s) * s

    x, run = torch.randn(3), compiled(norm)
    for s in (1.5, 2.5, 3.0):
        close(run(x, s), norm(x, s))


def test_modes_that_a_graph_sets_apply_inside_it_and_outlast_it():
    linear, x = nn.Linear(4, 4), torch.randn(4, 4)

    def switches_off(x):
        torch.set_grad_enabled(False)
        return linear(x) + linear.weight.lgamma(), linear.weight.t()

    run = compiled(switches_off, fallback=True)
    for _ in range(2):
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            assert not run(x)[0].requires_grad and not torch.is_grad_enabled()


def test_a_graph_over_the_limit_is_refused_while_it_is_traced(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    def long(x):
        for _ in range(40):
            x = x + 1
        return x

    monkeypatch.setattr(limits, "MAX_TRACED_OPERATIONS", 30)
    with pytest.raises(tw.Error, match="30"):
        tw.compile(endless, inputs=torch.ones(2))
    with pytest.warns(UserWarning, match="30"):
        close(compiled(long, fallback=True)(torch.zeros(2)), torch.full((2,), 40.0))
