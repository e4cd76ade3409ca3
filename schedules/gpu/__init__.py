"""Schedules for GPUs. A kernel is a few steps, each one launch of a product or of a loop nest."""
