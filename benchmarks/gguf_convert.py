"""Quantise a GGUF file with `restride convert` and with llama-quantize, as whole processes with the same threads.

python benchmarks/gguf_convert.py --gigabytes 2

The model has Llama 3.2 1B's layers and a vocabulary of its size, with random weights. It needs Linux, and
`make llama.cpp`.
"""

import argparse
import filecmp
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_CPP = Path(__file__).resolve().parents[1] / ".venv" / "llama.cpp" / "bin"
WIDTH, INNER, KEYS, TOKENS = 2048, 8192, 512, 128256
LAYER = {
    **dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,)),
    **dict.fromkeys(["attn_q", "attn_output"], (WIDTH, WIDTH)),
    **dict.fromkeys(["attn_k", "attn_v"], (KEYS, WIDTH)),
    **dict.fromkeys(["ffn_gate", "ffn_up"], (INNER, WIDTH)),
    "ffn_down": (WIDTH, INNER),
}


def save_model(path: Path, gigabytes: float) -> None:
    import gguf
    import numpy as np

    # The embedding is a quarter of the file, as it is in that model.
    tokens = min(TOKENS, int(gigabytes * 1e9 / 4 / 2 / WIDTH))
    layers = max(1, round((gigabytes * 1e9 / 2 - tokens * WIDTH) / sum(map(np.prod, LAYER.values()))))
    shapes = {"token_embd.weight": (tokens, WIDTH), "output_norm.weight": (WIDTH,)}
    shapes |= {f"blk.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in LAYER.items()}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([f"t{number}" for number in range(tokens)])
    writer.add_token_merges([f"t {number}" for number in range(2 * tokens)])
    dtypes = {name: np.dtype(np.float16 if len(shape) > 1 else np.float32) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, dtypes[name], int(np.prod(shape)) * dtypes[name].itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    # A prime number of values, so that no two blocks are the same.
    values = np.random.default_rng(0).normal(0, 0.02, 16_777_259).astype(np.float16)
    for name, shape in shapes.items():
        writer.write_tensor_data(np.resize(values, shape).astype(dtypes[name], copy=False))
    writer.close()


def measure(command: list[object]) -> tuple[float, float]:
    """The seconds, and the peak of resident memory in MB."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace")[-2000:])
    return seconds, usage.ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--mix", default="q4_k_m")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--folder", type=Path, help="where the files go; the default is the temporary folder")
    parser.add_argument("--save", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.save:
        return save_model(options.save, options.gigabytes)
    # Both programs inherit these cores, and restride starts threads for as many as it finds.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        source, ours, theirs = (Path(folder, f"{name}.gguf") for name in ("in", "ours", "theirs"))
        # In another process, since a child's peak of memory starts from its parent's.
        measure([sys.executable, __file__, "--gigabytes", options.gigabytes, "--save", source])
        os.sync()
        print(f"{source.stat().st_size / 1e9:.2f} GB to {options.mix}, {options.threads} threads\n")
        print("| program | seconds | peak MB |\n| --- | --- | --- |")
        restride = [sys.executable, "-m", "restride", "convert", source, ours, "--quantize", options.mix]
        commands = {
            "restride, which may have kernels to compile": restride,
            "restride": restride,
            "llama-quantize": [LLAMA_CPP / "llama-quantize", source, theirs, options.mix, options.threads],
        }
        times = {}
        for name, command in commands.items():
            if command is restride:
                ours.unlink(missing_ok=True)
            times[name], peak = measure(command)
            print(f"| {name} | {times[name]:.2f} | {peak:.0f} |", flush=True)
        verdict = "the same" if filecmp.cmp(ours, theirs, shallow=False) else "DIFFERENT"
        print(f"\n{times['llama-quantize'] / times['restride']:.1f} times as fast. The files are {verdict}.")


if __name__ == "__main__":
    main()
