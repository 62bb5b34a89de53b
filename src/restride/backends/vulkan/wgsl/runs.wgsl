// Up to four units of a run in the source, as whole quads if they are neighbours. Lanes from `count` on hold anything.
fn load_run(address: vec4i, count: u32) -> vec4u {
    var run = vec4u();
    if all(copy.step.xyz == vec3i(1, 0, 0)) {
        let lane = u32(address.x) & 3;
        run = load_quad(address.xyz);
        if lane + count > 4 {
            run = select(run, load_quad(address.xyz + vec3i(4, 0, 0)), LANES < vec4(lane));
        }
        run = rotate(run, lane);
    } else {
        let steps = vec4i(min(LANES, vec4(count - 1)));
        run.x = load_unit(address.xyz);
        run.y = load_unit(address.xyz + steps.y * copy.step.xyz);
        run.z = load_unit(address.xyz + steps.z * copy.step.xyz);
        run.w = load_unit(address.xyz + steps.w * copy.step.xyz);
    }
    $FINISH
}
