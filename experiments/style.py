"""The look that all plots share, and saving them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tilewright.ir.errors import Error, quote
from tilewright.ir.files import write_file

FORMATS = ("png", "svg", "pdf")

TUNED, DEFAULT, INK, FAINT = "#0b5cad", "#9dc3e6", "#22272e", "#e3e6ea"
PEERS = {
    "cuBLAS": "#76b900",
    "OpenBLAS": "#e69f00",
    "MKL": "#8a5a44",
    "AOCL": "#f0e442",
    "onednn": "#009e73",
    "OpenVINO": "#7b52ab",
    "libxsmm": "#cc79a7",
    "BLIS": "#9aa0a6",
    "PyTorch": "#d55e00",
    "ONNX Runtime": "#5f6368",
}


def colour_of_peer(name: str) -> str:
    """The forms in which a peer runs a model follow its name in brackets, and share its colour."""
    return PEERS[name.partition(" (")[0]]


@contextmanager
def styled() -> Iterator[None]:
    """Our style, without disturbing that of the user's own plots."""
    with matplotlib.rc_context(
        {
            "font.size": 9,
            "text.color": INK,
            "text.parse_math": False,
            "axes.titlesize": 10,
            "axes.titlelocation": "left",
            "axes.edgecolor": "#9aa0a6",
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.axisbelow": True,
            "grid.color": FAINT,
            "legend.frameon": False,
            "figure.constrained_layout.use": True,
            "svg.hashsalt": "tilewright",
        }
    ):
        yield


def label_of(spec: object, width: int = 60) -> str:
    """A workload's spec, short enough for an axis."""
    text = str(spec).removeprefix("matmul:").removeprefix("conv2d:")
    return text if len(text) <= width else text[: width - 3] + "..."


def plot_format(path: Path) -> str:
    form = path.suffix.lower().lstrip(".")
    if form not in FORMATS:
        raise Error(f"cannot write the plot {quote(path.name)}; end its name in .png, .svg or .pdf")
    return form


def render(figure: Figure, form: str) -> bytes:
    content = io.BytesIO()
    with styled():
        figure.savefig(content, format=form, dpi=min(140, 60000 / figure.get_figheight()))
    return content.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_file(path, render(figure, plot_format(path)))
