"""Predicting a schedule's speed from measured ones."""
