"""Comparisons with other libraries, and their plots."""
