"""Lists the data movement in a small Llama and a small ViT, and which of it `restride executorch` leaves.

    python benchmarks/executorch_coverage.py

The weights are random, so nothing is downloaded. A real model has the same operators.
"""

import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from executorch.exir import to_edge
from rich.console import Console
from rich.table import Table

from restride.export.executorch.pte import read_program, why_left

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, inputs):
        return self.model(inputs).logits


def models():
    llama = transformers.LlamaConfig(vocab_size=100, num_key_value_heads=2, use_cache=False, **SIZES)
    vit = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
    return {
        "Llama": (transformers.LlamaForCausalLM(llama), torch.randint(100, (1, 8))),
        "ViT": (transformers.ViTForImageClassification(vit), torch.randn(1, 3, 32, 32)),
    }


def count_calls(model, example):
    """The calls of each operator, by whether they are left."""
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        path.write_bytes(to_edge(torch.export.export(Logits(model), (example,))).to_executorch().buffer)
        for call, count in read_program(path).calls.items():
            counts[bool(why_left(call)), call.operator] += count
    return counts


def main():
    counts = {name: count_calls(*pair) for name, pair in models().items()}
    table = Table("operator", *counts, "", box=None)
    for left, operator in sorted(set().union(*counts.values())):
        table.add_row(operator, *(str(own[left, operator]) for own in counts.values()), "left" if left else "covered")
    Console().print(table)


if __name__ == "__main__":
    main()
