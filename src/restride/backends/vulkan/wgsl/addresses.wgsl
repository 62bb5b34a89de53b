// A unit is an element, or a word of a wider one. Four neighbours make a quad, which is held with a unit in each lane.
// An address counts units in x: along a buffer, or along a texture's packed dim, with the other two dims in y and z.
// A source address also has, in w, the index of its scale and bias.

struct Axis {
    source: vec4i,
    destination: vec3i,
    extent: u32,
}

struct Copy {
    source: vec4i,
    destination: vec3i,
    rank: u32,
    step: vec4i,  // between the units of a run in the source
    source_packed_dim: i32,
    destination_packed_dim: i32,
    workgroups: u32,
    @align(16) @size(64) shape: Shape,
    axes: array<Axis, $MAX_AXES>,
}

struct Place {
    source: vec4i,
    destination: vec3i,
}

const LANES = vec4u(0, 1, 2, 3);
const INVOCATIONS = ${INVOCATIONS}u;

@group(0) @binding(0) var<uniform> copy: Copy;

// The offsets of an index that counts through the axes from `first` up to `end`.
fn locate(index: u32, first: u32, end: u32) -> Place {
    var place = Place();
    var rest = index;
    for (var at = first; at < end; at++) {
        let axis = copy.axes[at];
        var position = rest;
        if at + 1 < end {
            rest /= axis.extent;
            position -= rest * axis.extent;
        }
        place.source += i32(position) * axis.source;
        place.destination += i32(position) * axis.destination;
    }
    return place;
}

// Brings lane `count` to the front. Some drivers crash on a vector that is indexed by a run-time value.
fn rotate(quad: vec4u, count: u32) -> vec4u {
    let by_two = select(quad, quad.zwxy, (count & 2) != 0);
    return select(by_two, by_two.yzwx, (count & 1) != 0);
}

// Which lanes of a quad are inside a run of `length` units, when its first lane is unit `first` of that run.
fn inside(first: i32, length: u32) -> vec4<bool> {
    return vec4u(first + vec4i(LANES)) < vec4(length);
}
