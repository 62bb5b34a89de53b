fn texel(address: vec3i, packed_dim: i32) -> vec3i {
    let packed = vec3(address.x >> 2, address.yz);
    return select(select(packed.yzx, packed.yxz, packed_dim == -2), packed, packed_dim == -1);
}
