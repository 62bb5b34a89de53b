"""Times two whole jobs on one thread: loading image batches, and decoding with a paged KV cache.

python benchmarks/jobs.py
"""

import numpy as np
import torch
import torch.nn.functional as F

import restride
from restride.cli.bench.timing import time_in_turns

MEAN, STD = (np.float32(values).reshape(3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
SCALE, BIAS = 1 / (255 * STD), -MEAN / STD
HEADS, BLOCK, DEPTH = 8, 16, 128
SLOT = (0, 2)


def collate_with_restride(items):
    return torch.from_numpy(restride.collate(items, "h w c -> c h w", dtype="float32", scale=SCALE, bias=BIAS))


def collate_with_numpy(items):
    return padded(np, items, lambda item: item.transpose(2, 0, 1) * SCALE + BIAS)


def collate_with_torch(items):
    scale, bias = torch.from_numpy(SCALE), torch.from_numpy(BIAS)
    return padded(torch, items, lambda item: torch.from_numpy(item).permute(2, 0, 1) * scale + bias)


def padded(library, items, convert):
    height, width, _ = np.max([item.shape for item in items], axis=0)
    batch = library.zeros((len(items), 3, height, width), dtype=library.float32)
    for slot, item in zip(batch, items):
        slot[:, : item.shape[0], : item.shape[1]] = convert(item)
    return torch.as_tensor(batch)


COLLATORS = {"restride": collate_with_restride, "NumPy": collate_with_numpy, "torch": collate_with_torch}


def last_batch(images, collate):
    """One pass of a DataLoader."""
    for batch in torch.utils.data.DataLoader(images, batch_size=32, collate_fn=collate):
        last = batch
    return last


def image_batches():
    """One pass of a DataLoader over 256 decoded images of 200 to 400 pixels a side."""
    generator = np.random.default_rng(0)
    images = [generator.integers(0, 256, (*generator.integers(200, 400, 2), 3), np.uint8) for _ in range(256)]
    return {name: lambda collate=collate: last_batch(images, collate) for name, collate in COLLATORS.items()}


def paged_decoding():
    """32 steps after 1000 tokens. Each appends a key and a value, gathers the sequence, and attends to it."""
    torch.manual_seed(0)
    caches = torch.randn(2, 256, HEADS, BLOCK, DEPTH).bfloat16()
    table, positions = torch.randperm(256), torch.arange(1032)
    slots = table[positions // BLOCK] * BLOCK + positions % BLOCK
    tokens = torch.randn(32, 3, 1, HEADS, DEPTH).bfloat16()

    def with_restride(cache, token, length):
        restride.index_copyto(cache, SLOT, slots[length - 1 : length], token)
        blocks = table[: -(-length // BLOCK)]
        by_head = cache.new_empty(HEADS, len(blocks), BLOCK, DEPTH)
        restride.index_select(cache, 0, blocks, out=by_head.transpose(0, 1))
        return by_head.flatten(1, 2)[:, :length]

    def with_torch(cache, token, length):
        cache[table[(length - 1) // BLOCK], :, (length - 1) % BLOCK] = token[0]
        blocks = table[: -(-length // BLOCK)]
        return cache.transpose(0, 1).index_select(1, blocks).flatten(1, 2)[:, :length]

    def decode(append_and_read):
        for length, (query, *pair) in enumerate(tokens, 1001):
            keys, values = (append_and_read(cache, token, length) for cache, token in zip(caches, pair))
            attended = F.scaled_dot_product_attention(query.transpose(0, 1)[None], keys[None], values[None])
        return attended

    return {"restride": lambda: decode(with_restride), "torch": lambda: decode(with_torch)}


def main():
    restride.set_num_threads(1)
    torch.set_num_threads(1)
    for job in (image_batches, paged_decoding):
        calls = job()
        expected, *others = (call() for call in calls.values())
        assert all(torch.equal(other, expected) for other in others), "the results differ"
        seconds = time_in_turns(calls, 3)
        for name, time in seconds.items():
            print(f"{job.__name__:16}{name:10}{time * 1e3:8.1f} ms {time / seconds['restride']:6.2f}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
