"""Checks that the installed Tilewright holds each file of the checkout's package, with those of the linked folders."""

import os
import sys
from pathlib import Path

import tilewright


def files_in(package):
    return {
        Path(folder, name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }


installed = Path(tilewright.__file__).parent
assert "site-packages" in installed.parts, installed
if missing := files_in(Path(__file__).parents[1] / "tilewright") - files_in(installed):
    sys.exit(f"not installed: {', '.join(sorted(map(str, missing)))}")
