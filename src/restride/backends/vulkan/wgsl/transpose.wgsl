// Each workgroup transposes one tile of a matrix whose rows are runs in the source, and whose columns are runs in the
// destination. A cell is `width` units that stay together, such as a float64 or a pixel. Pairs are (columns, rows).
struct Shape {
    matrix: vec2u,
    tile: vec2u,
    tiles: vec2u,
    axes_end: vec2u,  // the first axes count columns, the next ones rows, and the others matrices
    quads: vec2u,  // in a row of a tile, and in a column
    width: u32,
    inverse_width: u32,  // 2^16 / width, rounded up
    pitch: u32,
}

var<workgroup> tile: array<u32, $TILE_UNITS>;

// A run and a quad of it. Neighbouring invocations take texels that are neighbours in x, whichever dim is packed.
fn share_out(work: u32, runs: u32, quads: u32, packed_dim: i32) -> vec2u {
    if packed_dim < -1 {
        return vec2(work % runs, work / runs);
    }
    return vec2(work / quads, work % quads);
}

@compute @workgroup_size(INVOCATIONS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) invocation: u32,
) {
    let shape = copy.shape;
    let index = group.y * groups.x + group.x;
    if index >= copy.workgroups {
        return;
    }
    let band = index / shape.tiles.x;
    let corner = vec2(index % shape.tiles.x, band % shape.tiles.y) * shape.tile;
    let size = min(shape.tile, shape.matrix - corner);
    let units = size * shape.width;
    let matrix = locate(band / shape.tiles.y, shape.axes_end.y, copy.rank);
    let source_corner = copy.source + matrix.source + i32(corner.x * shape.width) * copy.step;
    let destination_corner = copy.destination + matrix.destination + vec3i(i32(corner.y * shape.width), 0, 0);

    for (var work = invocation; work < size.y * shape.quads.x; work += INVOCATIONS) {
        let share = share_out(work, size.y, shape.quads.x, copy.source_packed_dim);
        let row = share.x;
        let first = 4 * share.y;
        if first < units.x {
            let start = source_corner + locate(corner.y + row, shape.axes_end.x, shape.axes_end.y).source;
            let count = min(4, units.x - first);
            let run = load_run(start + i32(first) * copy.step, count);
            let at = row * shape.pitch + first;
            tile[at] = run.x;
            if count > 1 { tile[at + 1] = run.y; }
            if count > 2 { tile[at + 2] = run.z; }
            if count > 3 { tile[at + 3] = run.w; }
        }
    }
    workgroupBarrier();

    for (var work = invocation; work < size.x * shape.quads.y; work += INVOCATIONS) {
        let share = share_out(work, size.x, shape.quads.y, copy.destination_packed_dim);
        let column = share.x;
        let start = destination_corner + locate(corner.x + column, 0, shape.axes_end.x).destination;
        let first = i32(4 * share.y) - (start.x & 3);
        if first < i32(units.y) {
            let unit = min(vec4u(first + vec4i(LANES)), vec4(units.y - 1));
            let row = (unit * shape.inverse_width) >> vec4(16);
            let at = row * (shape.pitch - shape.width) + unit + column * shape.width;
            let values = vec4(tile[at.x], tile[at.y], tile[at.z], tile[at.w]);
            store_quad(start + vec3i(first, 0, 0), values, inside(first, units.y));
        }
    }
}
