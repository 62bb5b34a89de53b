"""Converts tiny models of every architecture to every format, loads the results in transformers, and runs them.

    make test-models
    PYTHONPATH=tests python -m models.experiment llama mixtral --format int4

A result is right if the loader misses no tensor, and computes what the source does with its weights rounded as the
format rounds them. Block float8 is also loaded as on a float8 GPU, with the product done on the CPU.
"""

import argparse
import collections
import io
import json
import multiprocessing
import shutil
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from unittest import mock

import torch
import transformers
from compressed_tensors.utils import match_named_modules
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import restride
from restride import rules

from models import tiny

FORMATS = {
    "int8": ("int8", None),
    "int8 groups": ("int8", (1, 32)),
    "float8": ("float8_e4m3fn", None),
    "float8 rows": ("float8_e4m3fn", (1, -1)),
    "float8 tensor": ("float8_e4m3fn", (-1, -1)),
    "mxfp8": ("mxfp8", None),
    "mxfp4": ("mxfp4", None),
    "int4": ("int4", None),
    "nvfp4": ("nvfp4", None),
}
# The families that have to convert, in every format.
REQUIRED = [
    "llama",
    "llama4",
    "llama4_text",
    "mistral",
    "mistral3",
    "ministral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen2_vl",
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gemma3n_text",
    "gemma4_text",
    "phi",
    "phi3",
    "phimoe",
]
LEAST_CONVERTED = 0.85
# In the norm of the output's error over that of the output. A rounding can change a token's choice of experts, so
# the worst quarter of the tokens does not count.
TOLERANCE = 0.1

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def product_on_the_cpu(input, weight, scale, block, bias=None, *rest, **keywords):
    assert weight.dtype == torch.float8_e4m3fn
    scale = scale.float() if scale.dtype != torch.uint8 else torch.exp2(scale.float() - 127)
    rows, columns = weight.shape
    assert scale.shape == (-(-rows // block[0]), -(-columns // block[1]))
    scale = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
    bias = None if bias is None else bias.to(input.dtype)
    return torch.nn.functional.linear(input, (weight.float() * scale).to(input.dtype), bias)


@contextmanager
def as_on_a_float8_gpu():
    """transformers then keeps the codes, in layers of its own."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"))
        stack.enter_context(mock.patch.object(finegrained_fp8, "fp8_linear", product_on_the_cpu))
        # Each load wraps this class's methods once more, until Python's stack overflows.
        fresh = type("FP8Experts", (finegrained_fp8.FP8Experts,), {})
        stack.enter_context(mock.patch.object(finegrained_fp8, "FP8Experts", fresh))
        yield


def load_and_run(cls, folder, inputs):
    """The model, its output, and the names that the loader missed or did not expect."""
    model, loading = cls.from_pretrained(folder, output_loading_info=True, experts_implementation="eager")
    return model, tiny.run(model, inputs), {str(name) for names in loading.values() for name in names}


def misdescribed_layers(described, original, restored):
    """The linear layers that the config calls quantised and are not, or the reverse. vLLM goes by that list."""
    targets = described["config_groups"]["group_0"]["targets"]
    listed = {name for name, _ in match_named_modules(restored, targets, described["ignore"])}
    before = dict(original.named_modules())
    layers = {name: layer.weight for name, layer in restored.named_modules() if isinstance(layer, torch.nn.Linear)}
    return listed ^ {name for name, weight in layers.items() if not weight.equal(before[name].weight.to(weight.dtype))}


def error_between(found, expected):
    return (
        ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).nan_to_num(9).quantile(0.75).item()
    )


def verdict(cls, source, inputs, *steps):
    """ "right", or a word for what happened and its cause."""
    result, restored = Path(source).with_name("result"), Path(source).with_name("restored")
    for folder in (result, restored):
        shutil.rmtree(folder, ignore_errors=True)
    try:
        restride.convert(source, result, *steps)
    except ValueError as error:
        assert not result.exists()
        return f"refused: {error}"
    restride.convert(result, restored, rules.dequantize())
    described = json.loads((result / "config.json").read_text())["quantization_config"]
    method = described["quant_method"]
    try:
        model, original, usual = load_and_run(cls, source, inputs)
        rounded, expected, unusual = load_and_run(cls, restored, inputs)
        if (error := error_between(expected, original)) > 1 or unusual != usual:
            return f"wrong: dequantised, it is off by {error:.2f}, and lacks {sorted(unusual - usual)[:3]}"
        if method == "compressed-tensors" and (names := misdescribed_layers(described, model, rounded)):
            return f"wrong: the config misdescribes {sorted(names)[:3]}"
        for place, loader in [("on a CPU", nullcontext), *[("on a GPU", as_on_a_float8_gpu)] * method.endswith("fp8")]:
            with loader():
                _, found, unusual = load_and_run(cls, result, inputs)
            if unusual - usual:
                return f"wrong: {place} the loader stumbles on {sorted(unusual - usual)[:3]}"
            if (error := error_between(found, expected)) > TOLERANCE:
                return f"wrong: {place} it is off by {error:.2f}"
    except Exception as error:
        return f"unloadable: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "right"


def trial(case):
    """The verdict for each format, or nothing if transformers cannot build, save and load this model tiny."""
    kind, dtype, formats = case
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
    ):
        if (built := tiny.build(kind, dtype)) is None:
            return kind, {}
        (model, inputs), source = built, Path(scratch, "source")
        try:
            model.save_pretrained(source)
            if error_between(load_and_run(type(model), source, inputs)[1], tiny.run(model, inputs)) > TOLERANCE:
                return kind, {}
        except Exception:
            return kind, {}
        steps = {name: rules.quantize(FORMATS[name][0], block=FORMATS[name][1]) for name in formats}
        return kind, {name: verdict(type(model), source, inputs, step) for name, step in steps.items()}


def main(kinds, dtype, formats, processes):
    counts, skipped, failures = collections.defaultdict(collections.Counter), [], 0
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        for kind, verdicts in pool.imap(
            trial, [(kind, dtype, formats) for kind in kinds or [*tiny.text_models(), *tiny.OTHERS]]
        ):
            skipped += [] if verdicts else [kind]
            for name, found in verdicts.items():
                counts[name][word := found.partition(":")[0]] += 1
                failures += word != "right" and (word != "refused" or kind in REQUIRED)
                if word != "right":
                    print(f"{kind}, {name}: {found}", flush=True)
    print(f"\nNot built tiny: {' '.join(skipped)}\n")
    words = "right", "refused", "wrong", "unloadable"
    counts["all"] = sum(counts.values(), collections.Counter())
    print(f"| format | {' | '.join(words)} | converted |\n" + "| --- " * 6 + "|")
    for name, count in counts.items():
        print(f"| {name} | {' | '.join(str(count[word]) for word in words)} | {count['right'] / count.total():.0%} |")
    is_enough = kinds or counts["all"]["right"] >= LEAST_CONVERTED * counts["all"].total()
    return bool(failures or not is_enough or set(skipped) & set(REQUIRED))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", help="model types. The default is all")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--format", action="append", choices=FORMATS, help="may be repeated. The default is all")
    parser.add_argument("--processes", type=int, help="the default is one for each core")
    options = parser.parse_args()
    sys.exit(main(options.kinds, getattr(torch, options.dtype), options.format or list(FORMATS), options.processes))
