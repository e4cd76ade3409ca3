"""Why a model's code stopped, where that is not a failed check. An export returns the same numbers."""

NEEDS_ROOM = -5
"""A size that follows from values is greater than the room that it was given."""

HOST_FAILED = -6
"""A call to Python raised an exception."""
