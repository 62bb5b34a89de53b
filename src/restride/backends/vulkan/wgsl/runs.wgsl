fn load_units(first: vec4i, second: vec4i, third: vec4i, fourth: vec4i) -> vec4u {
    let units = vec4(load_unit(first.xyz), load_unit(second.xyz), load_unit(third.xyz), load_unit(fourth.xyz));
    return convert_quad(units, vec4(first.w, second.w, third.w, fourth.w));
}

// Up to four units of a run in the source, as whole quads if they are neighbours. Lanes from `count` on hold anything.
fn load_run(address: vec4i, count: u32) -> vec4u {
    let step = copy.step;
    let steps = vec4i(min(LANES, vec4(count - 1)));
    if any(abs(step.xyz) != vec3i(1, 0, 0)) {
        return load_units(address, address + steps.y * step, address + steps.z * step, address + steps.w * step);
    }
    let lowest = address.xyz + vec3i(min(steps.w * step.x, 0), 0, 0);
    let lane = u32(lowest.x) & 3;
    var run = load_quad(lowest);
    if lane + count > 4 {
        run = select(run, load_quad(lowest + vec3i(4, 0, 0)), LANES < vec4(lane));
    }
    if step.x < 0 {
        run = rotate(run.wzyx, 0 - lane - count);
    } else if lane != 0 {
        run = rotate(run, lane);
    }
    return convert_quad(run, address.w + steps * step.w);
}
