"""Writes each model in the forms that ONNX Runtime's quantisers make: `quantised_files.py FOLDER [NAME...]`.

The folder must hold the model from `networks.py` and its samples from `samples.py`. `NAME.dynamic.onnx` quantises its
activations as it runs. `NAME.qdq.onnx` and `NAME.qoperator.onnx` have static scales from the calibration samples.
`minilm.int4.onnx` has its weights in `MatMulNBits` nodes, and `minilm.published.onnx` is the quantised file that is
published with MiniLM.
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

NAMES = ("minilm", "resnet50", "mobilenet_v2")
PER_CHANNEL_OPSET = 13


class Calibration:
    def __init__(self, samples: Path) -> None:
        self._feeds = (dict(np.load(each)) for each in sorted(samples.glob("calibration*.npz")))

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def is_transformer(name: str) -> bool:
    return name == "minilm"


def dynamic(name: str, model: Path, samples: Path, path: Path) -> None:
    """Convolutions get unsigned weights, which are what ONNX Runtime's `ConvInteger` is fastest with."""
    weights = QuantType.QInt8 if is_transformer(name) else QuantType.QUInt8
    quantization.quantize_dynamic(model, path, per_channel=is_transformer(name), weight_type=weights)


def static(form: QuantFormat, activations: QuantType, name: str, model: Path, samples: Path, path: Path) -> None:
    """Only a transformer's products are quantised, since codes inside its layer norms would ruin its results."""
    quantization.quantize_static(
        model,
        path,
        Calibration(samples),
        quant_format=form,
        op_types_to_quantize=["MatMul"] if is_transformer(name) else None,
        per_channel=True,
        activation_type=activations,
        weight_type=QuantType.QInt8,
    )


def int4(name: str, model: Path, samples: Path, path: Path) -> None:
    """Weights and activations are both quantised in blocks of 32, the activations to int8."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(model), block_size=32, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


FORMS: dict[str, Callable[[str, Path, Path, Path], None]] = {
    "dynamic": dynamic,
    "qdq": partial(static, QuantFormat.QDQ, QuantType.QInt8),
    "qoperator": partial(static, QuantFormat.QOperator, QuantType.QUInt8),
    "int4": int4,
}
"""Each static form has the type of activations that ONNX Runtime is fastest with in that form."""


def write_quantised(name: str, folder: Path) -> dict[str, Path]:
    """Write the forms that are still missing, and return the files of all."""
    paths = {form: folder / f"{name}.{form}.onnx" for form in FORMS if form != "int4" or is_transformer(name)}
    if missing := [form for form, path in paths.items() if not path.exists()]:
        with TemporaryDirectory() as scratch:
            prepared, model = Path(scratch) / "prepared.onnx", onnx.load(folder / f"{name}.onnx")
            if model.opset_import[0].version < PER_CHANNEL_OPSET:
                model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
            quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
            for form in missing:
                FORMS[form](name, prepared, folder / f"{name}.samples", paths[form])
    if name == "minilm":
        paths["published"] = folder / "minilm.published.onnx"
        if not paths["published"].exists():
            from huggingface_hub import hf_hub_download

            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), paths["published"])
    return paths


if __name__ == "__main__":
    for each in sys.argv[2:] or NAMES:
        write_quantised(each, Path(sys.argv[1]))
