"""All that a new HDF5 file has but the values of its arrays: groups, datasets, attributes, scales and links."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np

from restride.files.array_info import MISSING_MARKS
from restride.files.checkpoint import label
from restride.files.volumes import hdf5_source
from restride.files.volumes.hdf5_file import without_times
from restride.files.volumes.hdf5_source import (
    BARE_DIM,
    DEFLATE,
    DIM_ATTRIBUTES,
    FLETCHER32,
    LZF,
    NETCDF_NUMBERS,
    SHUFFLE,
    File,
    Filter,
)
from restride.files.volumes.tree import Array, Prepared, joined, parents, refusing, usual_chunks

# The filters that lose nothing, whatever the chunks and the type: HDF5's, then bzip2, blosc, LZ4, bitshuffle and zstd.
_LOSSLESS = (DEFLATE, SHUFFLE, FLETCHER32, LZF, 307, 32001, 32004, 32008, 32015)
# How many of a filter's first parameters it works out from the type and the chunks, and adds by itself.
_DERIVED = {SHUFFLE: 1, LZF: 3, 32008: 3}


class Layout:
    """From HDF5, types and attributes keep their exact form. A trial takes `notes`, and reserves no space."""

    def __init__(self, source: str, prepared: Prepared, file: Any, notes: list[str] | None) -> None:
        self.path, self.tree, self.arrays, self.file = source, prepared.tree, prepared.arrays, file
        self.is_trial, self.notes = notes is not None, [] if notes is None else notes
        self.own = self.tree.native if isinstance(self.tree.native, File) else None
        self.former: Any = None
        # The path in the result of everything that comes from the source.
        self.moved = {name: name for name in (*self.tree.groups, *(self.own.others if self.own else ()))}
        self.moved |= {array.info.origin: name for name, array in self.arrays.items()}
        self.has_new_dims = any(None in array.info.source_dims for array in self.arrays.values())

    def build(self) -> dict[str, Any]:
        with ExitStack() as stack:
            names = [*self.tree.groups, *self.arrays]
            if self.own:
                self.former = stack.enter_context(h5py.File(self.path, "r"))
                names = [self.moved[origin] for origin in self.own.order if origin in self.moved]
            for name in names:
                with refusing(f"HDF5 cannot store {name or '/'!r:.200}"):
                    self._add(name)
            for name, array in self.arrays.items():
                with refusing(f"HDF5 cannot name the dims of {label(name)}"):
                    self._name_dims(name, array)
            for name, link in self.own.links.items() if self.own else ():
                with refusing(f"the link {name!r:.200} cannot carry over"):
                    self.file[name] = self._link(name, link)
        return {name: self.file[name] for name in self.arrays}

    def _add(self, name: str) -> None:
        for group in parents([name]) + [name] * (name in self.tree.groups):
            if group and group not in self.file:
                creation = without_times(h5py.h5p.GROUP_CREATE)
                h5py.h5g.create(self.file.id, group.encode(), _utf8_names(), creation)
        array = self.arrays.get(name)
        former = self.former[f"/{array.info.origin if array else name}"] if self.own else None
        if array:
            self._add_array(name, array, former)
        elif isinstance(former, h5py.Datatype):
            self.file.copy(former, name, without_attrs=True)
        elif isinstance(former, h5py.Dataset):
            limits = {"maxshape": former.maxshape, "chunks": former.chunks} if former.chunks else {}
            self.file.create_dataset(name, former.shape, former.dtype, track_order=True, track_times=False, **limits)
        node = self.file[f"/{name}"]
        if former is not None:
            self._copy_attributes(former, node, array)
        else:
            self._add_attributes(name, node, array.info.attributes if array else self.tree.groups[name])

    def _add_array(self, name: str, array: Array, former: Any) -> None:
        (tensor, info, _), properties = array, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        dtype, chunks = tensor.dtype, info.chunks
        limits: tuple[int | None, ...] = tensor.shape
        if dtype.kind in "UT":
            dtype = h5py.string_dtype()
        elif dtype.kind in "mM" or dtype.type.__module__ != "numpy":
            raise TypeError(f"it has no type for {dtype}")
        elif former is not None and dtype == former.dtype and hdf5_source.is_padded_with_zeros(former.id.get_type()):
            dtype = h5py.Datatype(former.id.get_type().copy())
        if former is not None and former.chunks:
            limits = tuple(size if dim is None else former.maxshape[dim] for dim, size in zip(info.source_dims, limits))
        filters = self._filters(name, array, former) if tensor.shape else []
        if (chunks or filters or limits != tensor.shape) and tensor.shape:
            # A chunk may not be longer than its dim can become.
            limits = tuple(limit or None for limit in limits)
            chunks = tuple(min(size, limit or size) for size, limit in zip(chunks or usual_chunks(tensor), limits))
            properties.set_chunk(chunks)
            for each in filters:
                properties.set_filter(*each)
        elif not tensor.dtype.hasobject and tensor.dtype.kind != "U" and not self.is_trial:
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        # An empty string is the default, and netCDF's library crashes on a file that says so.
        fill = None if tensor.dtype.kind == "U" or (tensor.dtype.kind == "S" and not info.fill) else info.fill
        options = {"chunks": chunks, "maxshape": limits} if chunks else {}
        self.file.create_dataset(
            name, tensor.shape, dtype, fillvalue=fill, dcpl=properties, track_order=True, track_times=False, **options
        )

    def _filters(self, name: str, array: Array, former: Any) -> list[Filter]:
        if former is not None and array.keeps_codecs:
            own = hdf5_source.filters_of(former)
            if all(number in _LOSSLESS for number, *_ in own):
                return [(number, flags, values[_DERIVED.get(number, 0) :]) for number, flags, values in own]
        kind, level, is_shuffled, _ = array.info.compression
        if kind not in ("none", "gzip", "lzf"):
            if not array.keeps_codecs:
                raise ValueError(f"--compression {kind} is for zarr: expected gzip, lzf or none")
            self.notes.append(f"{label(name)} is compressed with gzip, which every HDF5 has, in place of {kind}.")
            kind, level = "gzip", 4
        optional, has_bytes = h5py.h5z.FLAG_OPTIONAL, array.tensor.dtype.kind not in "UTO"
        filters: list[Filter] = [(SHUFFLE, optional, ())] * (is_shuffled and has_bytes)
        filters += [(DEFLATE, optional, (level if level is not None and 0 <= level <= 9 else 6,))] * (kind == "gzip")
        filters += [(LZF, optional, ())] * (kind == "lzf")
        return filters + [(FLETCHER32, h5py.h5z.FLAG_MANDATORY, ())] * (array.info.has_checksum and has_bytes)

    def _copy_attributes(self, former: Any, node: Any, array: Array | None) -> None:
        for key in former.attrs:
            # netCDF numbers the dims by itself if none has a number.
            if key in DIM_ATTRIBUTES or (key in NETCDF_NUMBERS and self.has_new_dims):
                continue
            old = former.attrs.get_id(key)
            if array and key in MISSING_MARKS and array.tensor.dtype != former.dtype:
                if key in array.info.attributes:
                    node.attrs[key] = np.reshape(array.info.attributes[key], old.shape)
            elif array and key == "_Netcdf4Coordinates" and old.shape == (former.ndim,):
                node.attrs[key] = former.attrs[key][list(array.info.source_dims)]
            else:
                type = old.get_type().copy()
                new = h5py.h5a.create(node.id, old.name, type, old.get_space())
                if old.shape is not None:
                    has_pointers = type.detect_class(h5py.h5t.VLEN) or old.dtype.hasobject
                    values = np.zeros(old.shape, old.dtype if has_pointers else f"V{type.get_size()}")
                    old.read(values, None if has_pointers else type)
                    new.write(values, None if has_pointers else type)

    def _add_attributes(self, name: str, node: Any, attributes: Mapping[str, Any]) -> None:
        for key, value in attributes.items():
            if (stored := _as_attribute(value)) is None:
                self.notes.append(
                    f"The attribute {key!r:.100} of {name or '/'!r} is now JSON text, as HDF5 has no such type."
                )
            node.attrs[key] = json.dumps(value) if stored is None else stored

    def _name_dims(self, name: str, array: Array) -> None:
        """Attach scales as the source had them. xarray finds the names of dims only by their scales."""
        dataset, info = self.file[name], array.info
        scales = self.own.scales[info.origin] if self.own else []
        former = self.former[info.origin] if self.own else None
        if former is not None and former.is_scale and info.is_rearranged:
            raise ValueError("it is a dimension scale, and would no longer fit its dim: --match picks what to change")
        needs_scales = any(scales) if self.own else bool(self.tree.groups)
        for dim, length, dim_name, source_dim in zip(
            dataset.dims, dataset.shape, info.dim_names or (), info.source_dims
        ):
            is_kept, had, text = False, list[str](), ""
            if former is not None and source_dim is not None:
                is_kept, had, text = True, scales[source_dim], former.dims[source_dim].label
            attached = [self.moved[path] for path in had if path in self.moved]
            if needs_scales and dim_name and not attached and (had or not is_kept):
                attached = self._scale_for(name, dim_name, length)
            # Beside a scale, xarray would show a label as one more attribute.
            if text := text if is_kept or attached or dataset.is_scale else dim_name or "":
                dim.label = text
            for path in attached:
                dim.attach_scale(self.file[path])
        for at in sorted(set(range(len(scales))).difference(info.source_dims)):
            self.notes += [f"{label(name)} no longer has the dim of the scale {path!r}." for path in scales[at]]

    def _scale_for(self, name: str, dim_name: str, length: int) -> list[str]:
        """The path of a scale that has a dim's name, if there can be one."""
        path = joined(name.rpartition("/")[0], dim_name)
        if "/" in dim_name or dim_name == ".":
            return []
        if path not in self.file:
            made = self.file.create_dataset(path, (length,), ">f4", track_order=True, track_times=False)
            made.make_scale(f"{BARE_DIM.decode()}{length:10}")
        scale, array = self.file[path], self.arrays.get(path)
        if getattr(scale, "shape", None) != (length,) or (array and array.info.dim_names != (dim_name,)):
            self.notes.append(
                f"The dim {dim_name!r} of {label(name)} has only a label, since {path!r} is not its scale."
            )
            return []
        if not scale.is_scale:
            scale.make_scale(dim_name)
        return [path] * (path != name)

    def _link(self, name: str, link: Any) -> Any:
        if isinstance(link, str):
            if link not in self.moved:
                raise ValueError(f"its target, {link!r}, is left out")
            return self.file[f"/{self.moved[link]}"]
        if isinstance(link, h5py.SoftLink):
            target = link.path[1:] if link.path.startswith("/") else joined(name.rpartition("/")[0], link.path)
            return link if self.moved.get(target, target) == target else h5py.SoftLink(f"/{self.moved[target]}")
        self.notes.append(f"The link {name!r} still leads to {link.filename}, which was not converted.")
        return link


def _utf8_names() -> Any:
    (properties := h5py.h5p.create(h5py.h5p.LINK_CREATE)).set_char_encoding(h5py.h5t.CSET_UTF8)
    return properties


def _as_attribute(value: Any) -> Any:
    """What h5py stores for a value from JSON, or None if HDF5 has no type for it."""
    leaves = np.array(value, object)
    kinds = {type(leaf) for leaf in leaves.flat}
    if isinstance(value, np.ndarray | np.generic):
        return str(value) if isinstance(value, np.str_) else value
    if kinds == {str} and not any("\0" in leaf for leaf in leaves.flat):
        return value if isinstance(value, str) else leaves.astype(h5py.string_dtype())
    if kinds <= {int, float} or kinds == {bool}:
        numbers = np.array(value)
        is_exact = all(new == old or old != old for new, old in zip(numbers.ravel().tolist(), leaves.flat))
        return numbers if is_exact and numbers.dtype != object else None
    return None
