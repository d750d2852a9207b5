"""Pretrained models from the Hugging Face hub, and the means to run them on given weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from torch import Tensor, nn

RESNET18 = "timm/resnet18.a1_in1k"
GPT2 = "openai-community/gpt2"
VIT = "google/vit-base-patch16-224"


def download(repository: str) -> Path:
    """The path of a model's safetensors file, which the hub's client caches."""
    return Path(hf_hub_download(repository, "model.safetensors"))


def weights(repository: str) -> dict[str, np.ndarray]:
    return load_file(download(repository))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """ResNet-18 (He, Zhang, Ren and Sun, 2016), with the tensor names of timm's checkpoint."""

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.fc = nn.Linear(512, classes)

    def features(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.features(x))


def _tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.array(value)) for name, value in state.items()}


def resnet18(state: Mapping[str, Any] | None = None) -> ResNet18:
    """ResNet-18 in evaluation mode, holding `state` or else the pretrained weights."""
    network = ResNet18()
    network.load_state_dict(_tensors(weights(RESNET18) if state is None else state))
    return network.eval()


def imagenet_inputs(images: np.ndarray, size: int = 224) -> Tensor:
    """Resize and normalise uint8 images of shape (N, height, width, 3) as ResNet-18 expects."""
    x = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    x = nn.functional.interpolate(x, size=size, mode="bilinear")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (x - mean) / deviation


def gpt2(state: Mapping[str, Any] | None = None) -> Any:
    """GPT-2 with its head, in evaluation mode, holding `state` or else the pretrained weights."""
    from transformers import GPT2LMHeadModel

    network = GPT2LMHeadModel.from_pretrained(GPT2)
    if state is not None:
        held = network.transformer.state_dict()  # the file also has masks, which the class omits
        network.transformer.load_state_dict(_tensors({name: state[name] for name in held}))
    return network.eval()
