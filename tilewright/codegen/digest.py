"""Telling generators apart by their source, for what must never outlive or cross a change to it."""

import hashlib
from functools import cache
from pathlib import Path

import llvmlite


@cache
def generator_digest() -> str:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for folder in ("ir", "targets", "schedules", "codegen"):
        for path in sorted((Path(__file__).parents[1] / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
