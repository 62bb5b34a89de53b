"""Views that between them reach every kind of CPU kernel: the kind, a shape, a dtype and the view of it."""

import numpy as np

PATTERNS = {
    "padded rows": ("rows", (37, 301), "u2", lambda x: x[:, 1:]),
    "long rows": ("rows", (5, 3001), "u4", lambda x: x[::-1]),
    "heads": ("rows", (3, 19, 5, 40), "u2", lambda x: x.transpose(0, 2, 1, 3)),
    "to planar": ("shuffle", (23, 51, 3), "u1", lambda x: x.transpose(2, 0, 1)),
    "to packed": ("shuffle", (3, 23, 51), "u1", lambda x: x.transpose(1, 2, 0)),
    "swap channels": ("shuffle", (23, 51, 3), "u1", lambda x: x[..., ::-1]),
    "drop alpha": ("shuffle", (23, 51, 4), "u1", lambda x: x[..., :3]),
    "mirror pixels": ("shuffle", (7, 151, 3), "u1", lambda x: x[:, ::-1]),
    "step 2": ("shuffle", (9, 333), "u8", lambda x: x[:, ::2]),
    "small matrices": ("shuffle", (9, 7, 11, 5), "u1", lambda x: x.transpose(1, 0, 3, 2)),
    "short planes to packed": ("shuffle", (3, 9, 11, 7), "u1", lambda x: x.transpose(2, 1, 3, 0)),
    "five channels": ("shuffle", (5, 333), "u2", np.transpose),
    "repeated matrix": ("shuffle", (9, 1, 4, 4), "u4", lambda x: np.broadcast_to(x.swapaxes(2, 3), (9, 7, 4, 4))),
    "fill": ("shuffle", (9, 1), "u2", lambda x: np.broadcast_to(x, (9, 333))),
    **{f"{size}-byte matrix": ("transpose", (301, 139), f"V{size}", np.transpose) for size in (1, 2, 3, 4, 6, 8, 16)},
    **{f"{size}-byte lines": ("transpose", (512, 37), f"V{size}", np.transpose) for size in (1, 4, 16)},
    "few columns": ("transpose", (233, 11), "u1", np.transpose),
    "few rows": ("transpose", (11, 233), "u1", np.transpose),
    "stepped matrix": ("transpose", (151, 171), "u4", lambda x: x[::2, ::-2].T),
    "many short dims": ("transpose", (3,) * 9, "u4", np.transpose),
    "sparse": ("plain", (41, 1999), "u4", lambda x: x[:, ::19]),
    "odd elements": ("plain", (41, 53), "V22", np.transpose),
}
