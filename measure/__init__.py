"""Verifying and timing candidates in disposable processes."""
