"""Hugging Face's `generate` gives eager PyTorch's tokens, and does not compile again for each one."""

import runpy

import pytest
from eager import torch
from helpers import ROOT, optional

transformers = optional("transformers")

SMALL = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.3}


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes, **SMALL)).eval()


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, **SMALL)).eval()


def generated(model, prompts, **options):
    """Each prompt is a batch, which is padded on the left with zeros."""
    options |= {"min_new_tokens": 5, "max_new_tokens": 5}
    return [model.generate(ids, attention_mask=(ids > 0).long(), **options).tolist() for ids in prompts]


def agreeing(model, prompts, **options):
    wanted = generated(model, prompts, **options)
    model.compile(backend="tilewright", dynamic=True, fullgraph=True, options={"fallback": False, "threads": 1})
    assert generated(model, prompts, **options) == wanted


@pytest.mark.thorough
def test_a_llama_compiles_once_for_prompts_and_once_for_steps(built):
    agreeing(llama(), [torch.randint(3, 96, (1, length)) for length in (7, 3, 19)])
    assert len(built) == 2
    for specs in built:
        (attention,) = (each for each in specs if each.startswith("attention"))
        assert "group=2" in attention


@pytest.mark.thorough
def test_the_misses_of_kernels_with_ranges_are_reported(tuned_db, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DB", str(tuned_db))
    with pytest.warns(UserWarning, match="no exact winner .* For the largest"):
        agreeing(gpt2(), [torch.randint(3, 96, (1, 7))])


@pytest.mark.thorough
def test_gpt2_searches_beams_for_a_padded_batch(built):
    prompts = [torch.randint(3, 96, (2, length)) for length in (7, 11)]
    for each in prompts:
        each[0, :2] = 0
    agreeing(gpt2(), prompts, num_beams=3)
    assert len(built) == 2


@pytest.mark.thorough
def test_a_static_cache_is_written_in_place(built, monkeypatch):
    from tilewright.frontends.pytorch import partition

    written, function = [], partition.model_function
    monkeypatch.setattr(partition, "model_function", lambda *x: (written.append(len(x[-1])), function(*x))[1])
    agreeing(llama(), [torch.randint(3, 96, (1, length)) for length in (7, 12)], cache_implementation="static")
    assert written[-1] == 2 and len(built) <= 3


@pytest.mark.thorough
def test_the_examples_bare_loop_gives_eagers_tokens():
    model, prompt = llama(), [5, 17, 40, 8]
    generator = runpy.run_path(str(ROOT / "examples/text/generate.py"))["Generator"](model, 9, threads=1)
    assert [prompt + list(generator.tokens(prompt))] == generated(model, [torch.tensor([prompt])])[0]
