"""The built-in suites of benchmark shapes.

`paper` holds the layer shapes that tpp-mlir benchmarks, from Golin et al., "Towards a high-performance AI
compiler with upstream MLIR" (arXiv:2404.15204).
"""

from ..ir.errors import SpecError, quote
from ..ir.spec import parse_spec
from ..ir.workload import AnyWorkload

_PAPER = """
    1024x1024x512 1024x2560x1024 1024x352x512 1024x512x256 128x1024x1024 128x1024x4096 128x3072x768
    128x4096x1024 128x768x2304 128x768x3072 128x768x768 256x1024x1024 256x1024x4096 256x3072x768
    256x4096x1024 256x768x3072 256x768x768
"""
_SQUARE = "128x128x128 256x256x256 512x512x512 1024x1024x1024 2048x2048x2048"
_ODD = "127x127x127 197x768x768 197x197x64 257x509x251 513x513x513 77x1000x513 1021x67x1031"
_SKINNY = """
    1x1024x1024 1x3072x768 4x2048x2048 8x3072x768 16x1536x384 32x768x768 2048x1x512 3136x64x576
    33x33x65536
"""
_SMALL = "8x8x8 16x16x16 23x23x23 32x32x32 9x35x15 48x48x48 64x64x64 56x9x56"

SUITES = {
    "paper": (_PAPER, ""),
    "paper-layers": (_PAPER, ":const:bias:relu"),
    "square": (_SQUARE, ""),
    "odd": (_ODD, ""),
    "skinny": (_SKINNY, ""),
    "small": (_SMALL, ""),
}


def suite(name: str) -> list[AnyWorkload]:
    if name not in SUITES:
        raise SpecError(f"unknown suite {quote(name)}; the suites are {', '.join(SUITES)}")
    sizes, options = SUITES[name]
    return [parse_spec(f"matmul:{each}{options}") for each in sizes.split()]
