"""NVFP4's scale for a whole tensor, which layers that a loader joins have to share."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from restride.files.lazy import Constant, Lazy, Permuted, arrays_of
from restride.files.lost_values import largest_magnitude
from restride.files.tiles import LONG_RUN_BYTES, Box
from restride.formats import FLOAT32
from restride.jit.casts import E2M1, E4M3
from restride.ops.quantization import quantize

# With a global scale of 1, a block whose amax is under 6 * 2^-10 becomes zeros. Among weights that stay below four
# times that, such blocks are common.
LEAST_UNSCALED = 6 * 2.0**-8


class GlobalScale(Lazy):
    """That of the largest value in any of `inputs`, which are read when it is first needed. Their keys are for errors.

    If it `is_fixed` it is 1, and they are read to see that this will do.
    """

    def __init__(self, inputs: Mapping[str, Lazy], is_fixed: bool) -> None:
        super().__init__((1,), FLOAT32, (0,), 2 * LONG_RUN_BYTES)
        self.inputs, self.is_fixed = inputs, is_fixed
        self._lock = threading.Lock()
        self._value: np.ndarray | ValueError | None = None

    def read(self, box: Box) -> np.ndarray:
        with self._lock:
            if self._value is None:
                try:
                    self._value = self._measure()
                except ValueError as error:
                    self._value = error
        if isinstance(self._value, ValueError):
            raise self._value
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the number, and so does not read all the tensors again for each tile."""
        return Constant, (self.read((range(1),)),)

    def _measure(self) -> np.ndarray:
        amax, owner = 0.0, next(iter(self.inputs))
        for name, input in self.inputs.items():
            # In the order of its file, the tiles are small.
            for (array,) in arrays_of(Permuted(input, input.order)):
                # A NaN is never larger. It is refused when its block is quantised.
                if (found := largest_magnitude(array)) > amax:
                    amax, owner = found, name
        if not self.is_fixed:
            _, (_, scale) = quantize(np.full(16, amax, self.inputs[owner].dtype), "nvfp4")
            return np.asarray(scale)
        largest = E2M1.ceiling * E4M3.ceiling
        if amax and not LEAST_UNSCALED <= amax <= largest:
            raise ValueError(
                f"{owner} has the largest value of its experts, {amax:.3g}, and transformers ignores NVFP4 experts' "
                f"global scale: expected {LEAST_UNSCALED:.3g} to {largest:.0f}, or a format such as int4"
            )
        return np.ones(1, FLOAT32)
