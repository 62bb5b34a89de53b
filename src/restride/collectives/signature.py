"""A collective's signature: all of a call but its arrays. Ranks compare signatures, on the CPU and on a GPU alike."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from restride.caches import cached
from restride.collectives.errors import disagreement, out_of_step
from restride.collectives.reduction import OPS

# Native code tests for a range of kinds, so keep these four rows in order: calls that move one array, reductions, calls
# with a separate piece for each rank, and messages.
KINDS = (
    *("barrier", "exchange", "all_gather", "broadcast"),
    *("all_reduce", "all_reduce_rms_norm", "reduce", "reduce_scatter"),
    *("all_to_all", "gather", "scatter"),
    *("send", "recv"),
)
BARRIER, EXCHANGE, ALL_GATHER, BROADCAST, ALL_REDUCE, RMS_NORM, REDUCE, REDUCE_SCATTER = range(8)
ALL_TO_ALL, GATHER, SCATTER, SEND, RECV = range(8, len(KINDS))
ALGORITHMS = ("auto", "one_shot", "two_shot")
BYTE = np.dtype(np.uint8)

# The bytes of the field `call`: 0 is the kind, 1 the op, 2 the root or a norm's flags, 3 this flag, and 4 to 7 a
# norm's eps as a float32.
TWO_SHOT_BIT = 1 << 24
EPS_SHIFT = 32


# What a norm can quantise to.
NORM_FORMATS = ("float8_e4m3fn", "nvfp4")


class NormOptions(NamedTuple):
    """What the ranks of a norm must agree on, besides its arrays' size and dtype."""

    eps: float = 0.0
    has_bias: bool = False
    format: str | None = None
    has_given_scale: bool = False

    @property
    def flags(self) -> int:
        return self.has_bias | self.has_given_scale << 1 | (None, *NORM_FORMATS).index(self.format) << 2

    @staticmethod
    def describe(flags: int) -> list[str]:
        format = (None, *NORM_FORMATS)[flags >> 2]
        said = ("a bias", flags & 1), (f"quantize={format!r}", format), ("a given global_scale", flags & 2)
        return [text for text, applies in said if applies]


PLAIN_NORM = NormOptions()


class CallSignature(NamedTuple):
    """`dtype` is from `dtype_word`, `count` is in elements, and `detail` is the length of a norm's rows.

    `refusals` counts the rank's earlier calls that failed before it joined them. If two ranks' counts differ, one has
    skipped a call, so theirs are different calls however alike they look.
    """

    call: int
    dtype: int
    count: int = 0  # type: ignore[assignment]
    detail: int = 0
    refusals: int = 0

    @staticmethod
    def of(
        kind: str, dtype: np.dtype, op: str = "sum", root: int = 0, norm: NormOptions = PLAIN_NORM
    ) -> "CallSignature":
        call = struct.pack("<4Bf", KINDS.index(kind), OPS.index(op), root | norm.flags, 0, abs(norm.eps))
        return CallSignature(int.from_bytes(call, "little"), dtype_word(dtype))

    def __str__(self) -> str:
        kind, op, root, two_shot, eps = struct.unpack("<4Bf", self.call.to_bytes(8, "little"))
        name, elements = KINDS[kind], f"{self.count} elements of {dtype_name(self.dtype)}"
        norm = [f"eps={np.float32(eps)!s}", *NormOptions.describe(root if kind == RMS_NORM else 0)]
        op, root, algorithm = f"op={OPS[op]!r}", f"root={root}", f"algorithm={ALGORITHMS[1 + two_shot]!r}"
        if name == "exchange":
            return "empty(), or the set-up of a group or of its GPUs"
        arguments = {
            "barrier": [],
            "broadcast": [elements, root],
            "all_reduce": [elements, op, algorithm],
            "all_reduce_rms_norm": [f"{elements} in rows of {self.detail}", *norm, algorithm],
            "reduce": [elements, op, root],
            "reduce_scatter": [elements, op],
            "all_to_all": [dtype_name(self.dtype)],
            "gather": [dtype_name(self.dtype), root],
            "scatter": [dtype_name(self.dtype), root],
        }
        return f"{name}({', '.join(arguments.get(name, [elements]))})"


def mismatch(calls: Mapping[int, CallSignature]) -> str:
    """The message for ranks whose calls differ, given each rank's call."""
    refusals = {rank: call.refusals for rank, call in calls.items()}
    return out_of_step(refusals) if len(set(refusals.values())) > 1 else disagreement(calls)


def choice(value: object, name: str, choices: Sequence[str]) -> str:
    """`value` as `choices` spells it."""
    tidy = value.strip().lower().replace("-", "_") if isinstance(value, str) else None
    if tidy is None or tidy not in choices:
        error = TypeError if tidy is None else ValueError
        raise error(f"{name}={value!r} is unknown: expected one of {', '.join(map(repr, choices))}")
    return tidy


@cached
def dtype_word(dtype: np.dtype) -> int:
    """The dtype's name if that fits in a word, and otherwise a negative hash of it."""
    name = str(dtype).encode()
    if len(name) <= 8 and name.isascii():
        return int.from_bytes(name, "little")
    return ~int.from_bytes(hashlib.sha256(name).digest()[:7], "little")


def dtype_name(word: int) -> str:
    if word >= 0:
        return word.to_bytes(8, "little").rstrip(b"\0").decode()
    known = {dtype_word(dtype): str(dtype) for dtype in map(np.dtype, np.sctypeDict.values())}
    return known.get(word, f"a structured or time dtype (hash {~word:x})")
