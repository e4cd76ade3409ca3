"""Real inputs for the models that `networks.py` writes: `samples.py FOLDER [NAME...]`.

Each model gets a folder `NAME.samples` of `.npz` files. Those named `calibration*` set static scales, and those named
`check*` measure distances. The images are random crops of the photographs that scikit-learn and matplotlib ship. The
texts are passages from Python's own documentation.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

COUNTS = {"calibration": 16, "check": 8}
Samples = Iterator[dict[str, Any]]


def images() -> Samples:
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs = [*map(Image.fromarray, load_sample_images().images), Image.open(get_sample_data("grace_hopper.jpg"))]
    imagenet_mean, imagenet_deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    rng = np.random.default_rng(0)
    while True:
        for photograph in photographs:
            side = int(rng.uniform(0.5, 1) * min(photograph.size))
            left, top = (int(rng.integers(length - side + 1)) for length in photograph.size)
            pixels = np.asarray(photograph.resize((224, 224), box=(left, top, left + side, top + side))) / 255
            yield {"x": ((pixels - imagenet_mean) / imagenet_deviation).transpose(2, 0, 1)[None].astype(np.float32)}


def texts(repository: str, length: int, is_bert: bool = False) -> Samples:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    for _, text in sorted(topics.items()):
        sentences = " ".join(word for word in text.split() if word.rstrip(".,").isalpha())
        ids = np.array([tokenizer.encode(sentences).ids], np.int64)
        if ids.size == length:
            more = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)} if is_bert else {}
            yield {"input_ids": ids, **more}


SAMPLES: dict[str, Callable[[], Samples]] = {
    "minilm": partial(texts, "Xenova/all-MiniLM-L6-v2", 128, is_bert=True),
    "resnet50": images,
    "mobilenet_v2": images,
    "distilgpt2": partial(texts, "distilbert/distilgpt2", 64),
}


def write_samples(name: str, folder: Path) -> None:
    (home := folder / f"{name}.samples").mkdir(parents=True, exist_ok=True)
    stream = SAMPLES[name]()
    for purpose, count in COUNTS.items():
        for number in range(count):
            np.savez(home / f"{purpose}{number:02}.npz", **next(stream))


if __name__ == "__main__":
    for name in sys.argv[2:] or SAMPLES:
        write_samples(name, Path(sys.argv[1]))
