"""Turning a collective's arguments into a `CallSpec` struct. It holds all but the arrays."""

import numpy as np

from restride.caches import cached
from restride.collectives import tuning
from restride.collectives.calls import ALL_REDUCE, BYTE, KINDS, REDUCE_SCATTER, RMS_NORM, Call
from restride.collectives.host.kernels import load_adder, load_normaliser, load_reducer
from restride.collectives.host.records import CallSpec, new_struct
from restride.collectives.reduction import FLOATS, require_reducible
from restride.jit.target import host_target


@cached
def call_spec(
    kind: str,
    world_size: int,
    dtype: np.dtype = BYTE,
    op: str = "sum",
    algorithm: str = "one_shot",
    root: int = 0,
    eps: float = 0.0,
) -> np.ndarray:
    """The bytes of a `CallSpec`, for `Channel.run`. For a reduction, `dtype` must be in native byte order."""
    (made, memory), call, target = new_struct(CallSpec), Call.of(kind, dtype, op, root, eps), host_target()
    made.update(kind=KINDS.index(kind), call=call.call, dtype=call.dtype, root=root)
    if ALL_REDUCE <= made.kind <= REDUCE_SCATTER:
        require_reducible(dtype, op)
        made.reduce = load_reducer(dtype, op, world_size, target)
    if made.kind == RMS_NORM:
        made.add_all, made.add_sum = load_adder(dtype, world_size, target), load_adder(dtype, 1, target)
        made.normalise = load_normaliser(dtype, target)
    threshold = tuning.norm_two_shot_bytes if made.kind == RMS_NORM else tuning.two_shot_bytes
    automatic = threshold(world_size, dtype.name in FLOATS[:2])
    made.two_shot_bytes = {"auto": automatic, "one_shot": tuning.NEVER, "two_shot": 0}[algorithm]
    return memory
