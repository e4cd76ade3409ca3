"""Machines and their multiply-accumulate instructions, as data."""
