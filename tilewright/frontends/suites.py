"""The built-in suites of benchmark shapes.

`paper` holds the layer shapes that tpp-mlir benchmarks, from Golin et al., "Towards a high-performance AI
compiler with upstream MLIR" (arXiv:2404.15204).
"""

from tilewright.ir.errors import SpecError, quote
from tilewright.ir.spec import parse_spec
from tilewright.ir.workload import Workload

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

# The distinct convolutions of ResNet-50 v1.5 and of MobileNet v1, on one 224x224 image.
# Each is its input's channels and size, then its filters, kernel and stride.
_RESNET50 = """
    3,224,64,7,2 64,56,64,1,1 64,56,64,3,1 64,56,256,1,1 256,56,64,1,1 256,56,128,1,1 128,56,128,3,2
    128,28,512,1,1 256,56,512,1,2 512,28,128,1,1 128,28,128,3,1 512,28,256,1,1 256,28,256,3,2 256,14,1024,1,1
    512,28,1024,1,2 1024,14,256,1,1 256,14,256,3,1 1024,14,512,1,1 512,14,512,3,2 512,7,2048,1,1
    1024,14,2048,1,2 2048,7,512,1,1 512,7,512,3,1
"""
_DEPTHWISE = """
    32,112,32,3,1 64,112,64,3,2 128,56,128,3,1 128,56,128,3,2 256,28,256,3,1 256,28,256,3,2 512,14,512,3,1
    512,14,512,3,2 1024,7,1024,3,1
"""
_MOBILENET = """
    3,224,32,3,2 32,112,64,1,1 64,56,128,1,1 128,56,128,1,1 128,28,256,1,1 256,28,256,1,1 256,14,512,1,1
    512,14,512,1,1 512,7,1024,1,1 1024,7,1024,1,1
"""
_SOFTMAX = "1536x128 2364x197 1024x1024 16x50257"
_LAYERNORM = "128x384 128x768 197x768 1024x1024"
_ATTENTION = "1x12x128x64 1x12x128x32 1x12x128x64:causal 1x12x1024x64 1x12x1024x64:causal"


def _each(operator: str, sizes: str, options: str = "") -> list[str]:
    return [f"{operator}:{each}{options}" for each in sizes.split()]


def _convolutions(layers: str, depthwise: bool = False) -> list[str]:
    return [
        f"conv2d:1x{channels}x{size}x{size}:filters={filters}:kernel={kernel}:stride={stride}:pad={int(kernel) // 2}"
        f":groups={channels if depthwise else 1}:nhwc:const:bias:relu"
        for channels, size, filters, kernel, stride in (layer.split(",") for layer in layers.split())
    ]


SUITES = {
    "paper": _each("matmul", _PAPER),
    "paper-layers": _each("matmul", _PAPER, ":const:bias:relu"),
    "square": _each("matmul", _SQUARE),
    "odd": _each("matmul", _ODD),
    "skinny": _each("matmul", _SKINNY),
    "small": _each("matmul", _SMALL),
    "resnet50": _convolutions(_RESNET50),
    "mobilenet": _convolutions(_MOBILENET) + _convolutions(_DEPTHWISE, depthwise=True),
    "depthwise": _convolutions(_DEPTHWISE, depthwise=True),
    "softmax": _each("softmax", _SOFTMAX),
    "layernorm": _each("layernorm", _LAYERNORM, ":const"),
    "attention": _each("attention", _ATTENTION),
}


def suite(name: str) -> list[Workload]:
    if name not in SUITES:
        raise SpecError(f"unknown suite {quote(name)}; the suites are {', '.join(SUITES)}")
    return list(map(parse_spec, SUITES[name]))
