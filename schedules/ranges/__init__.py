"""Schedules for workloads whose sizes are only known at run time."""
