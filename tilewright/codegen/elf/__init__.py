"""A small linker, so that a shared library for Linux needs no toolchain. It takes only the objects that we emit."""
