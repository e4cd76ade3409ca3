"""Writes the ONNX models that the benchmarks time: `networks.py FOLDER [NAME...]`.

MiniLM is the published file. ResNet-18 and the MLP have random weights, and the others have their published ones.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn


def export(module: nn.Module, inputs: dict[str, Any], path: Path, open_axes: dict[int, str] | None = None) -> None:
    torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        dynamic_axes=dict.fromkeys(inputs, open_axes) if open_axes else None,
        opset_version=17,
        dynamo=False,
    )


def layer(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    norm = nn.BatchNorm2d(outputs)
    nn.init.uniform_(norm.weight, 1.5, 2.5)
    nn.init.normal_(norm.bias, std=0.1)
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), norm]


class Residual(nn.Module):
    def __init__(self, main: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.main, self.shortcut = nn.Sequential(*main), nn.Sequential(*shortcut)

    def forward(self, x: Any) -> Any:
        return self.main(x) + self.shortcut(x)


def classifier(body: list[nn.Module], channels: int) -> nn.Module:
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def one_image() -> dict[str, Any]:
    return {"x": torch.zeros(1, 3, 224, 224)}


def resnet18(path: Path) -> None:
    body, channels = [*layer(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if width == channels else 2
        main = [*layer(channels, width, 3, stride), nn.ReLU(), *layer(width, width, 3)]
        body += [Residual(main, layer(channels, width, 1, stride) if stride > 1 else []), nn.ReLU()]
        channels = width
    export(classifier(body, channels), one_image(), path)


def mobilenet_v2(path: Path) -> None:
    """With the weights that timm publishes. `names` has timm's name for each layer that has weights, in order."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    body, channels, names = [*layer(3, 32, 3, 2), nn.ReLU6()], 32, ["conv_stem", "bn1"]
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for stage, (expansion, width, count, first_stride) in enumerate(stages):
        for block, stride in enumerate([first_stride] + [1] * (count - 1)):
            parts = "conv_pw bn1 conv_dw bn2 conv_pwl bn3" if expansion > 1 else "conv_dw bn1 conv_pw bn2"
            names += [f"blocks.{stage}.{block}.{part}" for part in parts.split()]
            inner = channels * expansion
            main = [*layer(channels, inner, 1), nn.ReLU6()] * (expansion > 1)
            main += [*layer(inner, inner, 3, stride, inner), nn.ReLU6(), *layer(inner, width, 1)]
            body += [Residual(main, [])] if stride == 1 and width == channels else main
            channels = width
    model = classifier([*body, *layer(channels, 1280, 1), nn.ReLU6()], 1280)
    published = load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))
    layers = [each for each in model.modules() if hasattr(each, "weight")]
    for name, each in zip([*names, "conv_head", "bn2", "classifier"], layers, strict=True):
        each.load_state_dict({part: published[f"{name}.{part}"] for part in each.state_dict()})
    export(model, one_image(), path)


def mlp(path: Path) -> None:
    """Three layers of 1024 with bias and ReLU, at a batch of 256, as in the paper."""
    layers = [each for _ in range(3) for each in (nn.Linear(1024, 1024), nn.ReLU())]
    export(nn.Sequential(*layers), {"x": torch.zeros(256, 1024)}, path)


def minilm(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


class FirstResult(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Any) -> Any:
        return self.inner(x, **({} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}))[0]


def distilgpt2(path: Path) -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager", use_cache=False)
    export(FirstResult(model), {"input_ids": torch.arange(64)[None]}, path, {1: "tokens"})


def vit(path: Path) -> None:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224", attn_implementation="eager")
    export(FirstResult(model), one_image(), path)


def resnet50(path: Path) -> None:
    from transformers import AutoModelForImageClassification

    export(FirstResult(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")), one_image(), path)


NETWORKS: dict[str, Callable[[Path], None]] = {
    x.__name__: x for x in (minilm, resnet18, resnet50, mobilenet_v2, mlp, distilgpt2, vit)
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or NETWORKS:
        if not (folder / f"{name}.onnx").exists():
            torch.manual_seed(0)
            NETWORKS[name](folder / f"{name}.onnx")
