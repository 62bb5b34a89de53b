"""Copies between a swizzled buffer and a strided array.

The copy is cut into tiles that each begin a whole number of the swizzle's periods after the first. So one table of
offsets, swizzled when it is made, serves them all, and the driver only moves vectors. A tile that has to be transposed
or cast also takes an ordinary copy, to or from scratch that stays in the cache.

The weak spots: a swizzle that keeps less than a vector together is moved in units that small, and where strides share
so little with the period that no such tile fits, the driver swizzles each offset itself.
"""
