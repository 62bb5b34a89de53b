"""Unchanged PyTorch code, with and without `accelerate`.

    python examples/accelerated_model.py

The model is ConvNeXt's block, which goes from NCHW to NHWC and back around its MLP.
"""

import contextlib
import time

import torch
from torch import nn

import restride.torch


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.mlp(self.spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()


torch.manual_seed(0)
model, images = nn.Sequential(*(Block(96) for _ in range(3))), torch.randn(2, 96, 56, 56)
outputs, seconds = {}, {"torch": [], "accelerated": []}
for _ in range(5):
    for name, context in (("torch", contextlib.nullcontext), ("accelerated", restride.torch.accelerate)):
        with torch.inference_mode(), context():
            start = time.perf_counter()
            outputs[name] = model(images)
            seconds[name].append(time.perf_counter() - start)

torch.testing.assert_close(*outputs.values(), rtol=0, atol=0)
for name, times in seconds.items():
    print(f"{name:12} {min(times) * 1e3:6.1f} ms")
print("The output matches torch's exactly")
