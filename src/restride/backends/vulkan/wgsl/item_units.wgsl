// Each unit of a row is from the next item.
fn fill_quad(work: u32) {
    // Name every binding of the source: wgpu leaves an unused one out of the layout, and would then refuse it.
    _ = load_quad(copy.source.xyz);
    let line = divide(work, copy.shape.row_quads);
    let row = locate(line.quotient, 0, copy.rank);
    let start = copy.destination + row.destination;
    let first = i32(4 * line.remainder) - (start.x & 3);
    var units = vec4u();
    var scales = vec4i(copy.source.w);
    var written = vec4(false);
    for (var number = max(first, 0); number < min(first + 4, i32(copy.shape.row_length)); number++) {
        let item = find_item(u32(number));
        if item.is_copied {
            let address = copy.source + row.source + item.place.source;
            let lane = LANES == vec4u(u32(number - first));
            units = select(units, vec4(load_unit(address.xyz)), lane);
            scales = select(scales, vec4(address.w), lane);
            written = select(written, vec4(true), lane);
        }
    }
    if any(written) {
        store_quad(start + vec3i(first, 0, 0), convert_quad(units, scales), written);
    }
}
