"""The oldest PyTorch that the front end is tested with."""

import warnings

import torch

OLDEST = "2.13"
"""The extra `torch` asks for the same, but PyTorch is usually installed without it."""


def warn_if_too_old() -> None:
    """An older release mostly works, so it is not refused."""
    if torch.__version__ < f"{OLDEST}.dev0":
        warnings.warn(
            f"Tilewright supports PyTorch {OLDEST} and later, and this is {torch.__version__}. Some results, such as "
            f"those of resizes, may differ from eager PyTorch's; run `pip install 'torch>={OLDEST}'`",
            stacklevel=2,
        )
