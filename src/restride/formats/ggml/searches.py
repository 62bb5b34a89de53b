"""The searches by which a k-quant fits a sub-block, before the fit's own numbers are quantised.

Each minimises a weighted error. They are sensitive to the last bit, so every sum and product is taken in ggml's order,
and none is fused. Each also leaves the codes of its best fit, which stand if the sub-block's step later rounds to 0.

A name such as `sum_wxl` spells the terms of a sum: w is a weight, x a value, l its level, and l2 that squared.
"""

from collections.abc import Callable
from typing import NamedTuple

from restride.formats.ggml.lanes import (
    WRAPS_FROM,
    Lanes,
    Rows,
    absolute,
    accumulate,
    any_lane,
    divide,
    nearest_level,
    to_float,
    to_integer,
    update,
)
from restride.jit.code import Value, Variable

# A symmetric sub-block whose magnitudes are all below this counts as zeros.
NEGLIGIBLE = 1e-15
# How much the number of steps across a sub-block grows from one trial to the next.
_TRIAL_SPACING = 0.1
_SYMMETRIC_TRIALS_EACH_WAY = 9
_DESCENT_SWEEPS = 5


class AffineSearch(NamedTuple):
    """Fits `x = scale * code - offset`, with codes up to `highest` and an offset that is not negative.

    Each trial divides the range into a number of steps, from `highest + first_trial` up, rounds the values to codes,
    and fits a line through those by least squares. The best line so far gives the next trial its range.
    """

    highest: int
    first_trial: float
    trials: int
    # If so, errors are squared and a value weighs |x| + rms. Otherwise they are absolute, and it weighs |x|.
    is_squared: bool

    def fit(self, lanes: Lanes, values: Rows, codes: Rows) -> list[Value]:
        """The scale and the offset."""
        weights, levels = lanes.rows(values.count), lanes.rows(values.count)
        sum_w, sum_wx = self._weigh(lanes, values, weights)
        least, greatest = lanes.bounds(values)
        least = (least > 0.0).select(least.like(0.0), least)

        def level_at(at: Value, inverse: Value, origin: Value, may_wrap: bool = True) -> Value:
            return nearest_level(inverse * (values[at] - origin), 0, self.highest, may_wrap)

        def error_of(scale: Value, origin: Value, level: Callable[[Value], Value], unrolled: int) -> Value:
            (total,) = lanes.variables(0)
            for at in lanes.each(values, unrolled):
                miss = scale * level(at) + origin - values[at]
                accumulate(total, weights[at] * (miss * miss if self.is_squared else absolute(miss)))
            return total.get()

        plain = divide(self.highest, greatest - least)
        best_scale, best_origin = Variable(divide(1.0, plain)), Variable(least)
        best_error = Variable(error_of(best_scale.get(), least, lambda at: level_at(at, plain, least), 1))
        # What the best fit's codes were rounded with.
        rounded_inverse, rounded_origin = Variable(plain), Variable(least)

        with lanes.code.loop(self.trials) as trial:
            steps = _spaced(lanes, trial) + lanes.constant(self.first_trial) + self.highest
            start = best_origin.get()
            inverse = divide(steps, greatest - start)
            sums = lanes.variables(0, 0, 0)
            lowest, highest = (absolute(inverse * (bound - start)) for bound in (least, greatest))
            for may_wrap in lanes.code.cases(any_lane(~((lowest < WRAPS_FROM) & (highest < WRAPS_FROM)))):
                for at in lanes.each(values):
                    levels[at] = level = level_at(at, inverse, start, may_wrap)
                    weighted = weights[at] * level
                    for total, term in zip(sums, (weighted, weighted * level, weighted * values[at])):
                        accumulate(total, term)
            sum_wl, sum_wl2, sum_wxl = (total.get() for total in sums)

            determinant = sum_w * sum_wl2 - sum_wl * sum_wl
            origin = divide(sum_wl2 * sum_wx - sum_wl * sum_wxl, determinant)
            # A line that would start above 0 is fitted through 0 instead.
            is_above = origin > 0.0
            scale = is_above.select(divide(sum_wxl, sum_wl2), divide(sum_w * sum_wxl - sum_wx * sum_wl, determinant))
            origin = is_above.select(origin.like(0.0), origin)
            error = error_of(scale, origin, levels.__getitem__, 2)
            update(
                (determinant > 0.0) & (error < best_error.get()),
                (best_error, error),
                (best_scale, scale),
                (best_origin, origin),
                (rounded_inverse, inverse),
                (rounded_origin, start),
            )

        varies = greatest.differs(least)
        inverse, origin = varies.select(rounded_inverse.get(), 0.0), rounded_origin.get()
        fitted = [varies.select(best_scale.get(), 0.0), -varies.select(best_origin.get(), least)]
        for at, word in lanes.words(codes, lambda at: to_integer(level_at(at, inverse, origin))):
            codes[at] = word
        return fitted

    def _weigh(self, lanes: Lanes, values: Rows, weights: Rows) -> tuple[Value, Value]:
        """Fill `weights`. Gives their sum, and the weighted sum of the values."""
        # Adding to -0 changes nothing, not even a zero's sign.
        squares, sum_w, sum_wx = lanes.variables(0, 0, -0.0)
        if self.is_squared:
            for at in lanes.each(values):
                accumulate(squares, values[at] * values[at])
        rms = divide(squares.get(), values.count).intrinsic("sqrt")
        for at in lanes.each(values):
            weights[at] = weight = rms + absolute(values[at])
            accumulate(sum_w, weight)
            accumulate(sum_wx, weight * values[at])
        return sum_w.get(), sum_wx.get()


class _Symmetric:
    """A sub-block that is fitted as `x = scale * level`, with levels from `-zero` to `zero - 1`, weighted by x^2."""

    def __init__(self, lanes: Lanes, values: Rows, zero: int) -> None:
        self._lanes, self._values, self._zero = lanes, values, zero
        self.weights, self.moments = lanes.rows(values.count), lanes.rows(values.count)
        for at in lanes.each(values):
            self.weights[at] = weight = values[at] * values[at]
            self.moments[at] = weight * values[at]
        self._extreme = lanes.extreme(values)

    def inverse(self, steps: Value) -> Value:
        """The factor that takes the value with the largest magnitude to `-steps`."""
        return divide(-steps, self._extreme)

    def level_at(self, at: Value, inverse: Value) -> Value:
        return nearest_level(inverse * self._values[at], -self._zero, self._zero - 1, may_wrap=False)

    def sums(self, inverse: Value, levels: Rows | None = None) -> tuple[Value, Value]:
        """The weighted sums of x * level and of level^2. Their ratio is the best scale for these levels."""
        sum_wxl, sum_wl2 = self._lanes.variables(0, 0)
        for at in self._lanes.each(self._values):
            level = self.level_at(at, inverse)
            accumulate(sum_wxl, self.moments[at] * level)
            accumulate(sum_wl2, self.weights[at] * level * level)
            if levels:
                levels[at] = level
        return sum_wxl.get(), sum_wl2.get()

    def finish(self, scale: Value, level_at: Callable[[Value], Value], codes: Rows) -> list[Value]:
        counts = absolute(self._extreme) >= self._lanes.constant(NEGLIGIBLE)
        scale, mask = counts.select(scale, 0.0), counts.resize(32, signed=True)
        for at, word in self._lanes.words(codes, lambda at: to_integer(level_at(at)) + self._zero):
            codes[at] = word & mask
        return [scale]


def fit_by_trials(lanes: Lanes, values: Rows, codes: Rows, zero: int) -> list[Value]:
    """A symmetric scale. Each trial puts the extreme value from `zero - 0.9` to `zero + 0.9` steps from 0."""
    block = _Symmetric(lanes, values, zero)
    best_inverse = Variable(block.inverse(lanes.constant(zero)))
    sum_wxl, sum_wl2 = block.sums(best_inverse.get())
    best_scale = Variable(sum_wl2.differs(0.0).select(divide(sum_wxl, sum_wl2), 0.0))
    # By how much the fit lowers the error.
    best_gain = Variable(best_scale.get() * sum_wxl)
    with lanes.code.loop(_SYMMETRIC_TRIALS_EACH_WAY, start=-_SYMMETRIC_TRIALS_EACH_WAY) as index:
        # Trial 0 has been made.
        inverse = block.inverse(_spaced(lanes, index + (index >= 0).resize(64)) + zero)
        sum_wxl, sum_wl2 = block.sums(inverse)
        scale = divide(sum_wxl, sum_wl2)
        is_better = (sum_wl2 > 0.0) & (sum_wxl * sum_wxl > best_gain.get() * sum_wl2)
        update(is_better, (best_inverse, inverse), (best_scale, scale), (best_gain, scale * sum_wxl))
    return block.finish(best_scale.get(), lambda at: block.level_at(at, best_inverse.get()), codes)


def fit_by_descent(lanes: Lanes, values: Rows, codes: Rows, zero: int) -> list[Value]:
    """A symmetric scale. Each value in turn takes the level that the others' best scale gives it, if that helps."""
    block, levels = _Symmetric(lanes, values, zero), lanes.rows(values.count)
    sum_wxl, sum_wl2 = map(Variable, block.sums(block.inverse(lanes.constant(zero)), levels))
    sweeps = Variable(lanes.code.word(0))
    # A sweep that changes nothing in a lane would change nothing there again, so lanes can wait for one another.
    with lanes.code.forever() as exit:
        changed = Variable(to_integer(lanes.constant(0)))
        for at in lanes.each(values):
            weight, moment, old = block.weights[at], block.moments[at], levels[at]
            wxl, wl2 = sum_wxl.get(), sum_wl2.get()
            other_wxl, other_wl2 = wxl - moment * old, wl2 - weight * old * old
            new = nearest_level(divide(values[at] * other_wl2, other_wxl), -zero, zero - 1)
            new_wxl, new_wl2 = other_wxl + moment * new, other_wl2 + weight * new * new
            helps = (other_wxl > 0.0) & new.differs(old) & (new_wl2 > 0.0)
            helps &= new_wxl * new_wxl * wl2 > wxl * wxl * new_wl2
            update(helps, (sum_wxl, new_wxl), (sum_wl2, new_wl2))
            levels[at] = helps.select(new, old)
            changed.set(changed.get() | helps.resize(32, signed=True))
        sweeps.set(sweeps.get() + 1)
        exit.when(sweeps.get().equals(_DESCENT_SWEEPS) | ~any_lane(changed.get() < 0))
    scale = (sum_wl2.get() > 0.0).select(divide(sum_wxl.get(), sum_wl2.get()), 0.0)
    return block.finish(scale, levels.__getitem__, codes)


def _spaced(lanes: Lanes, trial: Value) -> Value:
    return to_float(trial.resize(32)).splat(lanes.count) * lanes.constant(_TRIAL_SPACING)
