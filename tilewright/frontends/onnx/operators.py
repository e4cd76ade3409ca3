"""Importing this module fills the table of translators."""

from . import (  # noqa: F401
    arithmetic,
    arrays,
    decoders,
    encoders,
    flow,
    fourier,
    grid_sample,
    grouped,
    indexed,
    layers,
    quantised,
    quantised_contrib,
    recurrent,
    resize,
    sampling,
)
