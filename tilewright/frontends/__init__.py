"""Turning what users bring into workloads."""
