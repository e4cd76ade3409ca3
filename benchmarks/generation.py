"""Times generation against eager PyTorch and llama.cpp: `generation.py FOLDER [MODEL] [--threads N...]`.

We enter under Hugging Face's `generate`, and in the bare loop of examples/text, which is like llama.cpp's own.
The contestants take turns at each prompt. A prompt's length is new to the compiled model in the first round. llama.cpp
takes part for a Llama-style model if LLAMA_PYTHON is set, as `llama_peer.py` describes. Results are kept in the folder,
so a run that was stopped goes on where it was.
"""

import argparse
import itertools
import json
import os
import runpy
import statistics
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama_peer
import torch
from run import markdown_table
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

Generator = runpy.run_path(str(Path(__file__).parents[1] / "examples/text/generate.py"))["Generator"]

EAGER = "eager f32"
PROMPT_LENGTHS, WARM_UP_LENGTH, NEW_TOKENS = (9, 40, 128), 17, 32


class Timer:
    """A streamer for `generate`. It is given the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def continuation(model: Any, prompt: list[int]) -> dict[str, Any]:
    ids, timer, start = torch.tensor([prompt]), Timer(), time.perf_counter()
    counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, streamer=timer, **counts
    )
    first = timer.times[1]
    return {"tokens": tokens[0, len(prompt) :].tolist(), "first": first - start, "rest": time.perf_counter() - first}


def bare_continuation(generator: Any, prompt: list[int]) -> dict[str, Any]:
    following, start = generator.tokens(prompt), time.perf_counter()
    tokens, first = [next(following)], time.perf_counter()
    tokens += itertools.islice(following, NEW_TOKENS - 1)
    return {"tokens": tokens, "first": first - start, "rest": time.perf_counter() - first}


def contestant(given: argparse.Namespace, name: str, threads: int) -> Any:
    """A function from a prompt to its continuation."""
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).eval()
    precision, _, loop = name.partition(",")
    options = {"precision": precision, "db": given.db or given.folder / "none.db"}
    if loop:
        return partial(
            bare_continuation, Generator(model, max(PROMPT_LENGTHS) + NEW_TOKENS, threads=threads, **options)
        )
    if name != EAGER:
        model.compile(backend="tilewright", dynamic=True, options=options | {"fallback": False})
    return partial(continuation, model)


def measure(given: argparse.Namespace, threads: int) -> dict[str, Any]:
    """For each contestant its `runs`, by round and then by prompt, and the seconds of its `warm-up`."""
    torch.set_num_threads(threads)
    torch.compiler.reset()
    text = AutoTokenizer.from_pretrained(given.model)(topics["execmodel"][:4000]).input_ids
    prompts = [text[length : 2 * length] for length in PROMPT_LENGTHS]
    models, results = {}, dict[str, Any]()
    for name in (EAGER, *given.precisions, *(f"{each}, bare loop" for each in given.bare)):
        start = time.perf_counter()
        models[name] = contestant(given, name, threads)
        models[name](text[:WARM_UP_LENGTH])
        results[name] = {"warm-up": time.perf_counter() - start, "runs": []}
    has_llama = "LLAMA_PYTHON" in os.environ and AutoConfig.from_pretrained(given.model).model_type == "llama"
    for _ in range(given.rounds):
        by_prompt = [{name: model(prompt) for name, model in models.items()} for prompt in prompts]
        for name in models:
            results[name]["runs"].append([each[name] for each in by_prompt])
        for kind in llama_peer.KINDS if has_llama else ():
            runs = llama_peer.generate(
                llama_peer.gguf_file(given.folder, kind, given.model), prompts, NEW_TOKENS, threads
            )
            results.setdefault(f"llama.cpp {kind}", {"runs": []})["runs"].append(runs)
    return results


def summary(result: dict[str, Any], eager: dict[str, Any]) -> dict[str, str]:
    def seconds(run: dict[str, Any]) -> float:
        return float(run["first"] + run["rest"])

    ours, theirs = (list(zip(*each["runs"], strict=True)) for each in (result, eager))
    speeds = [
        statistics.median(seconds(other) / seconds(own) for own, other in zip(*pair, strict=True))
        for pair in zip(ours, theirs, strict=True)
    ]
    same = sum(own[0]["tokens"] == other[0]["tokens"] for own, other in zip(ours, theirs, strict=True))
    return {
        "Over eager": f"{min(speeds):.2f}-{max(speeds):.2f}",
        "Prompt, tokens/s": f"{PROMPT_LENGTHS[-1] / statistics.median(run['first'] for run in ours[-1]):.0f}",
        "New tokens/s": f"{(NEW_TOKENS - 1) / statistics.median(run['rest'] for runs in ours for run in runs):.1f}",
        "Eager's tokens": f"{same} of {len(ours)}",
        "First call, s": f"{result['warm-up']:.0f}" if "warm-up" in result else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", nargs="?", default=llama_peer.MODEL)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--precisions", nargs="*", default=["f32", "int8"], help="under `generate`")
    parser.add_argument("--bare", nargs="*", default=["int8", "int4"], help="the precisions in the bare loop")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--db", type=Path, help="a tuning database; by default the models are untuned")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for threads in given.threads:
        kept = given.folder / f"generation-{given.model.rpartition('/')[2]}-{threads}.json"
        if not kept.exists():
            kept.write_text(json.dumps(measure(given, threads)))
        results = json.loads(kept.read_text())
        lines += [{"Threads": str(threads), "Model": x, **summary(y, results[EAGER])} for x, y in results.items()]
    print(markdown_table(lines))


if __name__ == "__main__":
    main()
