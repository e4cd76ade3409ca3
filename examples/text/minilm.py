"""Downloads MiniLM as `model.onnx`, and makes a folder of samples for it from the lines of a text file.

Try: python examples/text/minilm.py requests.txt
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL, TOKENS = "Xenova/all-MiniLM-L6-v2", 128


def main(requests: Path) -> None:
    shutil.copyfile(hf_hub_download(MODEL, "onnx/model.onnx"), "model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    Path("samples").mkdir(exist_ok=True)
    lines = [line for line in requests.read_text().splitlines() if line.strip()]
    for number, text in enumerate(tokenizer.encode_batch(lines)):
        inputs = {"input_ids": text.ids, "attention_mask": text.attention_mask, "token_type_ids": text.type_ids}
        np.savez(f"samples/{number}.npz", **{name: np.array([row], np.int64) for name, row in inputs.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
