"""Writes the folders in checkpoints/, with the code of format version 1. They must open in every later release.

git archive 6c3ba3b | tar x -C DIR && PYTHONPATH=DIR/src python tests/promises/record_checkpoints.py
"""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import restride
from restride import rules

FOLDER = Path(__file__).with_name("checkpoints")
LAYER = "model.layers.0"
MATRICES = {f"{LAYER}.mlp.up_proj.weight": (6, 64), "model.embed_tokens.weight": (2, 4)}
CASES = {
    "float8-blocks": ("llama", MATRICES, "float8_e4m3fn", (4, 48)),
    "float8-rows": ("llama", MATRICES, "float8_e4m3fn", (1, -1)),
    "float8-tensor": ("llama", MATRICES, "float8_e4m3fn", (-1, -1)),
    "int8-rows": ("llama", MATRICES, "int8", None),
    "int8-blocks": ("llama", MATRICES, "int8", (4, 48)),
    "mxfp8": ("llama", MATRICES, "mxfp8", None),
    "mxfp4": ("llama", MATRICES, "mxfp4", None),
    "mxfp4-experts": ("gpt_oss", {f"{LAYER}.mlp.experts.down_proj": (2, 32, 3)}, "mxfp4", None),
}

if __name__ == "__main__":
    for case, (model_type, shapes, format, block) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            draw = np.random.default_rng(0)
            tensors = {name: draw.normal(size=shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
            save_file(tensors, f"{scratch}/model.safetensors")
            Path(scratch, "config.json").write_text(json.dumps({"model_type": model_type, "dtype": "bfloat16"}))
            restride.convert(scratch, FOLDER / case, rules.quantize(format, block=block))
            restride.convert(FOLDER / case, scratch, rules.dequantize())
            (FOLDER / f"{case}.safetensors").write_bytes(Path(scratch, "model.safetensors").read_bytes())
