"""An image becomes the normalised patches that Qwen2-VL reads, in one pass.

    python examples/qwen2_vl_patches.py

Each row is a patch of 14 x 14 pixels, twice over, since the model takes a still image for two frames of a video. The
2 x 2 patches that it merges into one token are neighbouring rows.
"""

import numpy as np
from transformers import Qwen2VLImageProcessorPil

import restride

processor = Qwen2VLImageProcessorPil(do_resize=False)
PATCH, MERGED, FRAMES = processor.patch_size, processor.merge_size, processor.temporal_patch_size

# (x / 255 - mean) / std, written as x * scale + bias.
MEAN, STD = (np.reshape(values, (3, 1)) for values in (processor.image_mean, processor.image_std))
SCALE, BIAS = 1 / (255 * STD), -MEAN / STD


def patches(image: np.ndarray) -> np.ndarray:
    """`image` is uint8 RGB, resized so that 28 divides its height and width."""
    pattern = "(h mh ph) (w mw pw) c -> (h w mh mw) c (t ph pw)"
    lengths = {"mh": MERGED, "mw": MERGED, "ph": PATCH, "pw": PATCH, "t": FRAMES}
    by_channel = restride.repeat(image, pattern, dtype="float32", scale=SCALE, bias=BIAS, **lengths)
    return by_channel.reshape(len(by_channel), -1)


image = np.random.default_rng(0).integers(0, 256, (448, 672, 3), np.uint8)
pixel_values = patches(image)
np.testing.assert_allclose(pixel_values, processor(image, return_tensors="np")["pixel_values"], atol=1e-6)
print(f"{pixel_values.dtype} {pixel_values.shape}, which matches transformers' image processor")
