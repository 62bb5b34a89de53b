"""Convert a model to GGUF in each mix, and print its size and its perplexity in llama.cpp.

python benchmarks/gguf_perplexity.py --chunks 8

`make llama.cpp` installs llama-perplexity. It scores the second half of each chunk of 512 tokens.
"""

import argparse
import re
import subprocess
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

import restride
from restride import rules

LLAMA_CPP = Path(__file__).resolve().parents[1] / ".venv" / "llama.cpp" / "bin"
MIXES = ["q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k"]


def perplexity(model: Path, text: Path, chunks: int) -> float:
    command = [LLAMA_CPP / "llama-perplexity", "-m", model, "-f", text, "-c", "512", "-b", "512", "--no-warmup"]
    done = subprocess.run([*command, "--chunks", str(chunks)], capture_output=True, text=True, errors="replace")
    if not (found := re.search(r"Final estimate: PPL = ([0-9.]+)", done.stdout + done.stderr)):
        raise SystemExit(done.stderr[-2000:])
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="the default is a part of Python's language reference")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--mixes", nargs="+", default=MIXES)
    options = parser.parse_args()
    source = Path(options.model)
    if not source.is_dir():
        patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
        source = Path(snapshot_download(options.model, allow_patterns=patterns))
    print(f"{options.model}, {options.chunks} chunks of 512 tokens\n")
    print("| mix | MB | perplexity | over the original's | tensors that fell back |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        model, text, scores = Path(scratch, "model.gguf"), options.text or Path(scratch, "text.txt"), []
        if not options.text:
            text.write_text("\n".join(topics[name] for name in ("execmodel", "objects", "types")), "utf-8")
        for mix in [None, *options.mixes]:
            with warnings.catch_warnings(record=True, action="always") as notes:
                restride.convert(source, model, *([rules.quantize(mix)] if mix else []))
            fallbacks = sum(map(int, re.findall(r"fell back .*?: ([0-9]+)", "\n".join(str(n.message) for n in notes))))
            scores.append(perplexity(model, text, options.chunks))
            size, loss = model.stat().st_size / 1e6, scores[-1] / scores[0] - 1
            print(f"| {mix or '16 bits'} | {size:.0f} | {scores[-1]:.3f} | {loss:+.1%} | {fallbacks} |", flush=True)


if __name__ == "__main__":
    main()
