"""llama.cpp as a peer for generation: `llama_peer.py FOLDER [--threads N] [--prompt N] [--new N]`.

It needs `gguf` and a `llama-cpp-python` that was built for this machine. The latter may be in an environment of its
own, whose interpreter the variable LLAMA_PYTHON names. Every matrix is quantised, the embedding too, which is faster
than the files of llama.cpp's own quantiser.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ("Q8_0", "Q4_0")
_WANTED_FEATURES = {"avx2": "AVX2", "avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI", "asimddp": "DOTPROD"}
"""Linux's names for the features that a fair build uses if they are there, and llama.cpp's."""


def gguf_file(folder: Path, kind: str, model: str = MODEL) -> Path:
    """A Llama-style model's file, with weights of this kind and no tokenizer. It is written if it is not there."""
    path = folder / f"{model.rpartition('/')[2]}.{kind}.gguf"
    if not path.exists():
        _write(model, kind, partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


def generate(path: Path, prompts: Sequence[Sequence[int]], new: int, threads: int) -> list[dict[str, Any]]:
    """Continue each prompt greedily. A row has its `tokens`, and the seconds up to the `first` and for the `rest`."""
    request = json.dumps({"path": str(path), "prompts": list(map(list, prompts)), "new": new, "threads": threads})
    command = [os.environ.get("LLAMA_PYTHON", sys.executable), "-P", __file__, "--serve"]
    answer = subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, check=True)
    rows: list[dict[str, Any]] = json.loads(answer.stdout)
    return rows


def _write(model: str, kind: str, path: Path) -> None:
    import gguf
    import ml_dtypes  # noqa: F401  It gives NumPy the bf16 in which the weights are stored.
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(model, "model.safetensors")).items():
        weights, wanted = stored.astype(np.float32), gguf.GGMLQuantizationType[kind if stored.ndim == 2 else "F32"]
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and not the halves of a head.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        own_name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(own_name, gguf.quants.quantize(weights, wanted), raw_dtype=wanted)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _serve(path: str, prompts: list[list[int]], new: int, threads: int) -> list[dict[str, Any]]:
    import llama_cpp

    system, flags = llama_cpp.llama_print_system_info().decode(), Path("/proc/cpuinfo").read_text().split()
    if unused := [name for flag, name in _WANTED_FEATURES.items() if flag in flags and f" {name} = 1" not in system]:
        sys.exit(f"llama.cpp was built without {', '.join(unused)}; build it on this machine, with GGML_NATIVE=ON")
    context = max(map(len, prompts)) + new
    model = llama_cpp.Llama(path, n_ctx=context, n_threads=threads, n_threads_batch=threads, verbose=False)

    def next_token(tokens: list[int]) -> int:
        model.eval(tokens)
        return int(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).argmax())

    def continuation(prompt: list[int], count: int) -> dict[str, Any]:
        model.reset()
        start = time.perf_counter()
        tokens = [next_token(prompt)]
        middle = time.perf_counter()
        while len(tokens) < count:
            tokens.append(next_token(tokens[-1:]))
        return {"tokens": tokens, "first": middle - start, "rest": time.perf_counter() - middle}

    continuation(prompts[0][:8], 2)  # This reads the file's pages in.
    return [continuation(prompt, new) for prompt in prompts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, default in (("threads", 1), ("prompt", 128), ("new", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    prompt = np.random.default_rng(0).integers(100, 10_000, given.prompt).tolist()
    for kind in KINDS:
        rows = generate(gguf_file(given.folder, kind), [prompt] * 3, given.new, given.threads)
        first, rest = (min(row[part] for row in rows) for part in ("first", "rest"))
        print(f"{kind}: {given.prompt / first:.0f} tokens/s for the prompt, {(given.new - 1) / rest:.1f} after it")


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        json.dump(_serve(**json.load(sys.stdin)), sys.stdout)
    else:
        main()
