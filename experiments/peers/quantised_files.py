"""An ONNX model in the forms that ONNX Runtime's quantisers write. Its peers run these at our precision."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tilewright.ir.dtypes import Array

_PER_CHANNEL_OPSET = 13
_BLOCK = 32


@dataclass
class _Reader:
    samples: Iterator[Mapping[str, Array]]

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self.samples, None)


@dataclass(frozen=True)
class QuantisedFiles:
    model: Path
    samples: Sequence[Mapping[str, Array]]
    """They give the static forms their scales."""
    folder: Path

    def path(self, form: str) -> Path:
        """The file of a form. It is written if the folder lacks it."""
        writers: dict[str, Callable[[Path], None]] = {
            "dynamic": self._dynamic,
            # Each static form has the type of activations that ONNX Runtime is fastest with in that form.
            "qdq": lambda path: self._static(path, QuantFormat.QDQ, QuantType.QInt8),
            "qoperator": lambda path: self._static(path, QuantFormat.QOperator, QuantType.QUInt8),
            "8bit": lambda path: self._by_group(path, 8),
            "4bit": lambda path: self._by_group(path, 4),
        }
        path = self.folder / f"{self.model.stem}.{form}.onnx"
        if not path.exists():
            with _without_advice():
                writers[form](unfinished := path.with_suffix(".unfinished.onnx"))
            unfinished.rename(path)
        return path

    @cached_property
    def has_convolutions(self) -> bool:
        return any(node.op_type == "Conv" for node in onnx.load(self.model, load_external_data=False).graph.node)

    def _dynamic(self, path: Path) -> None:
        """Convolutions get unsigned weights, which are what ONNX Runtime's `ConvInteger` is fastest with."""
        weights = QuantType.QUInt8 if self.has_convolutions else QuantType.QInt8
        quantization.quantize_dynamic(self._prepared, path, per_channel=not self.has_convolutions, weight_type=weights)

    def _static(self, path: Path, form: QuantFormat, activations: QuantType) -> None:
        """Only a transformer's products are quantised, since codes inside its layer norms would ruin its results."""
        quantization.quantize_static(
            self._prepared,
            path,
            _Reader(iter(self.samples)),
            quant_format=form,
            op_types_to_quantize=None if self.has_convolutions else ["MatMul", "Gemm"],
            per_channel=True,
            activation_type=activations,
            weight_type=QuantType.QInt8,
        )

    def _by_group(self, path: Path, bits: int) -> None:
        """Weights and activations are both quantised in blocks, the activations to int8."""
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        model = onnx.load(self._prepared)
        quantiser = MatMulNBitsQuantizer(model, bits=bits, block_size=_BLOCK, is_symmetric=True, accuracy_level=4)
        quantiser.model.replace_gemm_with_matmul()
        quantiser.process()
        quantiser.model.save_model_to_file(str(path))

    @cached_property
    def _prepared(self) -> Path:
        model, path = onnx.load(self.model), self.folder / f"{self.model.stem}.prepared.onnx"
        if max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx")) < _PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        quantization.quant_pre_process(model, path, skip_symbolic_shape=True)
        return path


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantisers log a line for each node."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
