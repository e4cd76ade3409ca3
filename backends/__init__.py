"""Backends, which generate code for a target, and devices, which run it."""

__all__: list[str] = []
