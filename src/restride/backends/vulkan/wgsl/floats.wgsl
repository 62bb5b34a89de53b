// Floats are handled as their bits, because a device may flush subnormals, round as it likes and assume away NaNs.
const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
const NAN = 0x7fc00000u;

// A float32 is significand * 2^(exponent - 150).
fn significand(bits: u32) -> u32 {
    return (bits & 0x7fffff) | select(0u, 0x800000u, (bits & INFINITY) != 0);
}

fn exponent(bits: u32) -> u32 {
    return max((bits & INFINITY) >> 23, 1);
}

// Shifts right, rounding to nearest even.
fn round_off(bits: u32, dropped: u32) -> u32 {
    return (bits + ((bits >> dropped) & 1) + (1u << (dropped - 1)) - 1) >> dropped;
}
