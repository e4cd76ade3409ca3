"""The ways in which ONNX Runtime and OpenVINO run a whole model, as it is given and at lower precisions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.ir.dtypes import Array
from tilewright.measure.timing import timed

from .contestant import Contestant
from .frameworks import ONNX_RUNTIME, OPENVINO, WholeRun, installed_frameworks

AS_GIVEN = ""
FORMS = {
    "f32": [AS_GIVEN],
    "bf16": [AS_GIVEN, "bf16"],
    "int8": ["dynamic", "qdq", "qoperator", "8bit"],
    "int4": ["4bit"],
}
"""What each precision is compared with. All but the first two forms are files from ONNX Runtime's quantisers."""
_STATIC, _BY_GROUP = ("qdq", "qoperator"), ("8bit", "4bit")


@dataclass(frozen=True)
class PeerModel:
    contestant: Contestant
    compute: Callable[[Mapping[str, Array]], Sequence[Array]]


@dataclass(frozen=True)
class ModelPeers:
    path: Path
    inputs: Mapping[str, Array]
    """What the peers are timed on."""
    threads: int
    note: Callable[[str], None]
    """It is told why a peer is left out."""

    def as_given(self) -> Iterator[PeerModel]:
        return self._running(self.path, AS_GIVEN)

    def lowered(
        self, forms: Sequence[str], samples: Sequence[Mapping[str, Array]], folder: Path
    ) -> Iterator[PeerModel]:
        """Static forms need samples. Quantised files are kept in the folder."""
        quantised = [form for form in forms if form not in FORMS["bf16"] and (samples or form not in _STATIC)]
        for form in (each for each in FORMS["bf16"] if each in forms):
            yield from self._running(self.path, form)
        if not quantised or not self._installed([ONNX_RUNTIME]):
            return
        from .quantised_files import QuantisedFiles

        files = QuantisedFiles(self.path, samples, folder)
        for form in (each for each in quantised if not (each in _BY_GROUP and files.has_convolutions)):
            try:
                path = files.path(form)
            except Exception as error:  # The quantisers' errors share no narrower class.
                self.note(f"ONNX Runtime cannot write its {form} form, which is left out: {_reason(error)}")
            else:
                yield from self._running(path, form)

    def _running(self, path: Path, form: str) -> Iterator[PeerModel]:
        for peer in self._installed([OPENVINO] if form == "bf16" else [ONNX_RUNTIME, OPENVINO]):
            name = f"{peer.NAME} ({form})" if form else peer.NAME
            try:
                ways: list[WholeRun] = peer.whole_model(path, self.inputs, self.threads, form)
            except Exception as error:  # Nor do the peers'.
                self.note(f"{name} cannot run it, and is left out: {_reason(error)}")
                continue
            for way in ways:
                run = timed(way.run, peer.idle(self.threads))
                yield PeerModel(Contestant(name + way.remark, peer.VERSION, run), way.compute)

    def _installed(self, modules: Sequence[str]) -> list[Any]:
        return installed_frameworks(modules if self.path.suffix.lower() == ".onnx" else [])


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[-200:]
