"""Quantise a model in each format, dequantise it, load it in transformers, and print its perplexity.

python benchmarks/perplexity.py --tokens 2048

transformers also reads the quantised folder itself, which checks the names and the quantization_config. Where that asks
for quantised activations, as vLLM would apply them, the last column has their cost.
"""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download

import restride
from restride import rules

CASES = [
    ("float8_e4m3fn", None),
    ("float8_e4m3fn", (1, -1)),
    ("int8", (1, -1)),
    ("int8", (1, 64)),
    ("mxfp8", (1, 32)),
    ("mxfp4", (1, 32)),
    ("int4", None),
    ("int4", (1, 32)),
    ("int4_asymmetric", None),
    ("nvfp4", None),
]
WINDOW_TOKENS = 512


def perplexity(folder: Path, tokens: torch.Tensor, **options: object) -> float:
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    if loading["missing_keys"]:
        raise ValueError(f"transformers did not find {sorted(loading['missing_keys'])[0]}")
    windows = [window for window in tokens.split(WINDOW_TOKENS, dim=1) if window.numel() > 1]
    with torch.no_grad():
        total = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    return math.exp(total / (tokens.numel() - len(windows)))


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="the default is a part of Python's language reference")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = Path(options.model)
    if not source.is_dir():
        source = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))
    text = options.text.read_text("utf-8-sig") if options.text else topics["execmodel"] + topics["objects"]
    tokens = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids[
        :, : options.tokens
    ]
    print(f"{options.model}, {tokens.numel()} tokens, transformers {transformers.__version__}\n")
    print(
        "| format | block | MB | dequantised by restride | read by transformers | with its activations |\n"
        + "| --- " * 6
        + "|"
    )
    print(f"| the original | | {megabytes(source):.0f} | | {perplexity(source, tokens):.3f} | |", flush=True)
    for format, block in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            quantized, restored = Path(scratch, "quantized"), Path(scratch, "restored")
            restride.convert(source, quantized, rules.quantize(format, block=block))
            restride.convert(quantized, restored, rules.dequantize())
            scores = [perplexity(restored, tokens), perplexity(quantized, tokens)]
            if "input_activations" in (quantized / "config.json").read_text():
                kept = transformers.CompressedTensorsConfig(dequantize=False)
                scores.append(perplexity(quantized, tokens, quantization_config=kept))
            row = format, block or "default", f"{megabytes(quantized):.0f}", *(f"{score:.3f}" for score in scores)
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
