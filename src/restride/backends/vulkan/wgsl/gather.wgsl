// A row is a run of units that are consecutive in the destination. Each invocation fills one quad of one row.
struct Shape {
    quads: u32,
    row_axes: u32,  // the first axes make a row, and the others count rows
    row_length: u32,
    row_quads: u32,
    rows_abreast: u32,  // how many rows lie between one quad and the next of the same row
}

@compute @workgroup_size(INVOCATIONS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) invocation: u32,
) {
    let shape = copy.shape;
    let work = (group.y * groups.x + group.x) * INVOCATIONS + invocation;
    if work >= shape.quads {
        return;
    }
    var quad = work;
    var row_index = 0u;
    if shape.row_axes < copy.rank {
        let line = work / shape.rows_abreast;
        quad = line % shape.row_quads;
        row_index = work % shape.rows_abreast + line / shape.row_quads * shape.rows_abreast;
    }
    let row = locate(row_index, shape.row_axes, copy.rank);
    let start = copy.destination + row.destination;
    let first = i32(4 * quad) - (start.x & 3);
    if first >= i32(shape.row_length) {
        return;
    }

    // One pass, unless the innermost axis ends inside the quad.
    let innermost = copy.axes[0];
    let end = min(u32(first + 4), shape.row_length);
    var values = vec4u();
    var index = u32(max(first, 0));
    while index < end {
        let position = index % innermost.extent;
        let offset = i32(position) * innermost.source + locate(index / innermost.extent, 1, shape.row_axes).source;
        let count = min(end - index, innermost.extent - position);
        let run = load_run(copy.source + row.source + offset, count);
        let lane = u32(i32(index) - first);
        values = select(values, rotate(run, 4 - lane), LANES >= vec4(lane));
        index += count;
    }
    store_quad(start + vec3i(first, 0, 0), values, inside(first, shape.row_length));
}
