"""Writes `exported.pt2` beside this file: a saved program that calls every operator, as the released version saves it.

Run it only with the released version's source first on PYTHONPATH.
"""

import io
import zipfile
from pathlib import Path

import torch

import restride

PATH = Path(__file__).with_name("exported.pt2")


class EveryOperator(torch.nn.Module):
    def forward(self, x, index):
        data, scale = restride.quantize(x, "int8", block=(1, -1))
        codes, scales, written = torch.empty_like(data), torch.empty_like(scale), torch.zeros_like(x)
        restride.quantize(-x, "int8", block=(1, -1), out=(codes, scales))
        restride.index_copyto(written, 0, index, x[:2], ignore_index=-1)
        return (
            restride.rearrange(x, "h (w c) -> c w h", c=2, scale=2),
            restride.slice_copy(x, 0, 1),
            restride.cat([x, x], 1),
            restride.pad(x, (1, 2), value=3),
            restride.roll(x, 1, 1),
            restride.collate([x[0], x[0, :2]]),
            restride.index_select(x, 0, index),
            restride.dequantize(data, scale, "int8", block=(1, -1), dtype="float32"),
            # The two that only a traced backward pass has.
            torch.ops.restride.adjoint(x, "flip", "((...,),)", [1], x.shape, x.dtype),
            torch.ops.restride.parts(x, "rolled", "((...,),(...,),)", [1, 1], 0, 1, x.shape, True),
            codes,
            scales,
            written,
        )


def inputs(rows):
    return torch.arange(rows * 4.0).reshape(rows, 4) - 5, torch.tensor([2, -1])


def save(path):
    program = torch.export.export(EveryOperator(), inputs(5), dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
    torch.export.save(program, stored := io.BytesIO())
    with zipfile.ZipFile(stored) as plain, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as compressed:
        for name in plain.namelist():
            compressed.writestr(name, plain.read(name))


if __name__ == "__main__":
    save(PATH)
