@group(0) @binding(4) var<storage, read> coefficients: array<vec2u>;

// Shifts right, and sets the last bit if anything was dropped.
fn shift_sticky(bits: u32, count: u32) -> u32 {
    let dropped = min(count, 31);
    return (bits >> dropped) | u32((bits & ((1u << dropped) - 1)) != 0);
}

// The float32 nearest to digits * 2^(power - 157), for digits from 1 to 2^31 - 1.
fn nearest_float(digits: u32, power: i32) -> u32 {
    let leading = 30 - firstLeadingBit(digits);
    let biased = min(power - i32(leading), 255);
    let aligned = shift_sticky(digits << leading, u32(max(1 - biased, 0)));
    return min((u32(max(biased - 1, 0)) << 23) + round_off(aligned, 7), INFINITY);
}

fn multiply(left: u32, right: u32) -> u32 {
    let sign = (left ^ right) & SIGN;
    let large = max(left & ~SIGN, right & ~SIGN);
    let small = min(left & ~SIGN, right & ~SIGN);
    if large >= INFINITY {
        return select(sign | INFINITY, NAN, large > INFINITY || small == 0);
    }
    if small == 0 {
        return sign;
    }
    // The 48-bit product of the normalised significands, from their 12-bit halves.
    let significands = vec2(significand(large), significand(small));
    let leading = 23 - firstLeadingBit(significands);
    let high = (significands << leading) >> vec2(12);
    let low = (significands << leading) & vec2(0xfff);
    let bottom = low.x * low.y;
    let middle = high.x * low.y + low.x * high.y + (bottom >> 12);
    let digits = (((high.x * high.y) << 6) + (middle >> 6)) | u32(((middle & 0x3f) | (bottom & 0xfff)) != 0);
    return sign | nearest_float(digits, i32(exponent(large) + exponent(small)) - i32(leading.x + leading.y) - 125);
}

fn add(left: u32, right: u32) -> u32 {
    let swapped = (left & ~SIGN) < (right & ~SIGN);
    let large = select(left, right, swapped);
    let small = select(right, left, swapped);
    let cancels = (large ^ small) == SIGN;
    if (large & INFINITY) == INFINITY {
        return select(large, NAN, cancels);
    }
    if cancels || (large & ~SIGN) == 0 {
        return select(large, 0u, cancels);
    }
    let major = significand(large) << 6;
    let minor = shift_sticky(significand(small) << 6, exponent(large) - exponent(small));
    let digits = select(major + minor, major - minor, (large ^ small) >= SIGN);
    return (large & SIGN) | nearest_float(digits, i32(exponent(large)) + 1);
}

// Rounds twice, as the CPU does. A device's own arithmetic may fuse the two steps.
fn scale_and_bias(bits: u32, index: i32) -> u32 {
    let pair = coefficients[index];
    return add(multiply(bits, pair.x), pair.y);
}
