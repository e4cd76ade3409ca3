"""Greedy text generation with a Hugging Face model, in a loop with no framework in it.

Try: python examples/text/generate.py "The capital of France is" --precision int8
"""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tilewright as tw


class RecordingCache(DynamicCache):
    """A cache that begins with `past`, and keeps apart what each layer adds to it."""

    def __init__(self, past: torch.Tensor | None) -> None:
        super().__init__()
        self.added: list[torch.Tensor] = []
        if past is not None:
            for layer, (keys, values) in enumerate(past.permute(1, 2, 3, 0, 4)):
                super().update(keys[None], values[None], layer)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *others: Any, **named: Any) -> Any:
        self.added += [keys[0].transpose(0, 1), values[0].transpose(0, 1)]
        return super().update(keys, values, *others, **named)


class Decoder(torch.nn.Module):
    """From some tokens, and the cache of those before them, to the next token's scores and their own part of the cache.

    A cache has the axes (token, layer, key or value, head, depth). Tokens come first, so that its start is dense.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, past: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        cache = RecordingCache(past)
        scores = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return scores[0, 0], torch.stack(cache.added, 1).unflatten(1, (-1, 2))


class Generator:
    """One compiled model reads a prompt of two tokens or more, and another takes each step after that."""

    def __init__(self, model: Any, context: int, **options: Any) -> None:
        decoder, ids = Decoder(model).eval(), torch.zeros((1, 8), dtype=torch.int64)
        with torch.no_grad():
            scores, past = decoder(ids)
        lengths = range(2, context + 1)
        self._prompt = tw.compile(decoder, inputs=[ids], shapes={"ids": (1, lengths)}, **options)
        self._step = tw.compile(
            decoder, inputs=[ids[:, :1], past], shapes={"past": (lengths, *past.shape[1:])}, **options
        )
        self._scores, self._cache = scores.numpy(), np.zeros((context, *past.shape[1:]), np.float32)

    def tokens(self, prompt: Sequence[int]) -> Iterator[int]:
        """Yield the tokens that follow a prompt, until the context is full."""
        scores, cache = self._scores, self._cache
        self._prompt(np.array([prompt]), out=(scores, cache[: len(prompt)]))
        for length in range(len(prompt), len(cache)):
            yield (token := int(scores.argmax()))
            self._step(np.array([[token]]), cache[:length], out=(scores, cache[length : length + 1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--context", type=int, default=64, help="the most tokens, those of the prompt included")
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    generator = Generator(model, given.context, precision=given.precision)
    print(given.prompt + tokenizer.decode(list(generator.tokens(tokenizer(given.prompt).input_ids))))


if __name__ == "__main__":
    main()
