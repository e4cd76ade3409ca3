import runpy
from pathlib import Path

import numpy as np
from helpers import ROOT


def test_each_line_becomes_a_padded_sample(library, tmp_path, monkeypatch):
    tokenizers, hub = library("tokenizers"), library("huggingface_hub")
    monkeypatch.chdir(tmp_path)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "one": 1, "two": 2}, "[PAD]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("onnx").mkdir()
    Path("onnx/model.onnx").write_text("the model")
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name: name)
    Path("requests.txt").write_text("two one\n\n" + "one " * 200)

    runpy.run_path(str(ROOT / "examples/text/minilm.py"))["main"](Path("requests.txt"))

    short, long = (np.load(f"samples/{number}.npz") for number in range(2))
    assert short["input_ids"].tolist() == [[2, 1] + [0] * 126] and short["attention_mask"].sum() == 2
    assert long["input_ids"].shape == (1, 128) and Path("model.onnx").read_text() == "the model"
