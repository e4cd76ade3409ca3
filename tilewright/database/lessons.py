"""Moved to `tilewright.costmodel.archive`."""

from tilewright.costmodel.archive import Archive

__all__ = ["Archive"]
