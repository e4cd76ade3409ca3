"""`tilewright.load`. This must not import LLVM."""

import os

from .general_model import model_of
from .model import Model
from .model_file import Contents, from_bytes, read_file
from .saved_code import SavedCode


def load(path: str | os.PathLike[str]) -> Model:
    """Open a file that `Model.save` wrote. Its weights are mapped into memory, and nothing is compiled.

    The file holds machine code, so load only one that you would run as a program.
    """
    return _model_of(read_file(path), os.fspath(path))


def unpickle(content: bytes) -> Model:
    origin = "a pickled model"
    return _model_of(from_bytes(content, origin), origin)


def _model_of(contents: Contents, origin: str) -> Model:
    return model_of(contents.description, contents.name, SavedCode(contents, origin))
