"""A BGR frame becomes a normalised, planar RGB float tensor in one pass.

python examples/image_preprocessing.py
"""

import numpy as np

import restride

MEAN, STD = np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1), np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1)

frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), dtype=np.uint8)
rgb = frame[..., ::-1]

# (x / 255 - mean) / std, written as x * scale + bias.
planar = restride.rearrange(rgb, "h w c -> c h w", dtype="float32", scale=1 / (255 * STD), bias=-MEAN / STD)

np.testing.assert_allclose(planar, (rgb.transpose(2, 0, 1) / 255 - MEAN) / STD, atol=1e-6)
print(f"{planar.dtype} {planar.shape}, which matches NumPy")
