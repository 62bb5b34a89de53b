"""Reading and allocating the arrays of NumPy, torch and CuPy in native code."""

import contextlib
import ctypes
import sys
from typing import Annotated, Any, cast

import numpy as np

from restride.arrays.abi import exchange_api
from restride.arrays.cuda import cupy_stream, empty_cupy
from restride.arrays.dtypes import from_torch, to_torch
from restride.arrays.operand import MAX_RANK
from restride.arrays.torch import HUGE_PAGE_BYTES, empty_tensor
from restride.backends.cpu.batch import Batch
from restride.caches import Cache
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.builtin import WRITEABLE, allocate_forever
from restride.jit.externs import Object, ObjectHeader, Tuple
from restride.jit.native import NULL, address, call, local, local_words, macro, place_of, pointer, python_object, symbol
from restride.jit.structs import WORD, Array, Inline, Int32, Struct
from restride.runtime.native.numpy_allocator import NDARRAY, new_array

# One of these is among a thread's dispatch keys under a dispatch mode, `make_fx`, `torch.func` and `torch.jit.trace`.
_RECORDING_KEYS = ("Python", "PreDispatch", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "Tracer")
_RECORDING_KEY_COUNT = len(_RECORDING_KEYS)


class Strided(Struct):
    """Any library's array. `dtype` is NumPy's, and `strides` are in bytes. `gpu` is 0, or a GPU's ordinal plus 1."""

    object: Object
    is_tensor: int
    gpu: int
    data: int
    dtype: Object
    rank: int
    shape: Array[int]
    strides: Array[int]


class NumPyArray(Struct):
    header: Annotated[ObjectHeader, Inline()]
    data: int
    rank: Int32
    shape: Array[int]
    strides: Array[int]
    base: Object
    dtype: Object
    flags: Int32


class DType(Struct):
    """The start of NumPy's `PyArray_Descr`. `flags` is 0 for plain bits without fields."""

    header: Annotated[ObjectHeader, Inline()]
    scalar_type: Object
    characters: Int32
    number: Int32
    flags: int
    itemsize: int


class _DLTensor(Struct):
    data: int
    device_type: Int32
    device: Int32
    rank: Int32
    dtype: Int32
    shape: Array[int]
    strides: Array[int]
    byte_offset: int


class _Torch(Struct):
    """All 0 until `connect_torch` has run."""

    tensor_type: Object
    parameter_type: Object
    forward_ad: Object
    increment_version: Object
    empty_strided: Object
    # The modules `torch._C` and `torch._C._dynamo.guards`, in which only a build for CUDA has what a GPU needs.
    core: Object
    guards: Object
    # From DLPack's C exchange API.
    export: int
    # The addresses of the functions in `_TORCH_FUNCTIONS`.
    is_neg: int
    is_conj: int
    requires_grad: int
    is_grad_enabled: int
    is_key_included: int
    get_data_ptr: int
    get_dtype: int
    get_storage_size: int
    get_storage_offset: int
    # The numbers of `_RECORDING_KEYS`.
    recording_keys: Annotated[Array[int], Inline(len(_RECORDING_KEYS))]
    # By torch's number for a dtype, once it has been met: its object, and NumPy's dtype or None.
    torch_dtypes: Annotated[Array[int], Inline(128)]
    numpy_dtypes: Annotated[Array[int], Inline(128)]


def _plain_dtype(dtype: Any) -> np.dtype | None:
    """None for the dtypes that NumPy lacks, the quantised ones among them."""
    return None if from_torch(dtype).names else from_torch(dtype)


def _holds_plain_values(kind: Any) -> bool:
    """False for a masked array, and for a tensor whose class takes over torch's functions."""
    if issubclass(kind, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        return not (masked and issubclass(kind, masked.MaskedArray))
    tensor = sys.modules["torch"].Tensor
    hook = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    defaults = tensor.__torch_function__.__func__, sys.modules["torch"].nn.Parameter.__torch_function__
    return hook in defaults and kind.__torch_dispatch__ is tensor.__torch_dispatch__


def _empty_beside(like: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    return sys.modules["torch"].empty(shape, dtype=dtype, device=like.device)


_PLAIN_SUBCLASSES = python_object("plain_subclasses", Cache(_holds_plain_values))
_TORCH = symbol("torch", allocate_forever(_Torch.NBYTES))
_PLAIN_DTYPE, _TO_TORCH, _EMPTY_TENSOR = (python_object(f.__name__, f) for f in (_plain_dtype, to_torch, empty_tensor))
_DTYPE, _CURRENT_LEVEL = (python_object(name, name) for name in ("dtype", "_current_level"))
_EMPTY_BESIDE = python_object("empty_beside", _empty_beside)
_CURRENT_DEVICE, _CURRENT_STREAM, _EMPTY_STRIDED_CUDA = (
    python_object(name, name) for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream", "_empty_strided_cuda")
)
# DLDeviceType.
_CPU, _CUDA = 1, 2
# From torch's stable C ABI where it has them. The C++ names spell out their parameters, so no others can match.
_TORCH_FUNCTIONS = {
    **{name: f"aoti_torch_{name}" for name in ("get_data_ptr", "get_dtype", "get_storage_size", "get_storage_offset")},
    "is_neg": "_ZN2at6native6is_negERKNS_6TensorE",
    "is_conj": "_ZN2at6native7is_conjERKNS_6TensorE",
    "requires_grad": "_ZNK3c1010TensorImpl13requires_gradEv",
    "is_grad_enabled": "_ZN3c108GradMode10is_enabledEv",
    "is_key_included": "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
}

type_of = macro(lambda code, item: ObjectHeader.place(pointer(item), "type").load())


def connect_torch() -> None:
    """Let native code read tensors, if the program has imported a torch that has the interfaces for that."""
    torch: Any = sys.modules.get("torch")
    # It may be half imported, and `export` is among the last things that it gets.
    if _Torch(_TORCH).forward_ad or not hasattr(torch, "export"):
        return
    # What the code that torch.compile generates calls. `torch.empty` takes three times as long.
    empty_strided = torch._C._dynamo.guards._empty_strided_cpu
    library, probe = ctypes.CDLL(torch._C.__file__), empty_strided((), (), torch.uint8)
    known, export = _Torch(_TORCH), 0
    # An unknown version must not fail a call on other arrays. Tensors then go to their adapter, which reports it.
    with contextlib.suppress(TypeError):
        if table := exchange_api(torch.Tensor):
            # After the table's header and three other functions comes `dltensor_from_py_object_no_sync`, or null.
            export = _word_at(table + 5 * WORD)
    if (
        export
        and all(hasattr(library, name) for name in _TORCH_FUNCTIONS.values())
        # The functions take a pointer to an `at::Tensor`, which python_variable.h puts straight after the header.
        and _word_at(id(probe) + ObjectHeader.NBYTES) == probe._cdata
    ):
        known.update(**{field: _word_at(ctypes.addressof(library[name])) for field, name in _TORCH_FUNCTIONS.items()})
        known.export = export
        for position, name in enumerate(_RECORDING_KEYS):
            known.recording_keys[position] = int(torch._C._parse_dispatch_key(name))
        known.empty_strided = python_object("empty_strided", empty_strided)
        known.increment_version = python_object("increment_version", torch._C._increment_version)
        known.update(forward_ad=id(torch.autograd.forward_ad), core=id(torch._C), guards=id(torch._C._dynamo.guards))
        known.update(tensor_type=id(torch.Tensor), parameter_type=id(torch.nn.Parameter))
    known.forward_ad = id(torch.autograd.forward_ad)


def _word_at(place: int) -> int:
    return ctypes.c_size_t.from_address(place).value


def read(batch: Batch, item: Object, write: bool) -> Strided:
    """An array in host memory."""
    array = read_numpy_or_torch(batch, item, write)
    return NULL if array and array.gpu else array


def read_numpy_or_torch(batch: Batch, item: Object, write: bool) -> Strided:
    """Null for any other kind of array. The shape is copied, because Python code may run before the call is over."""
    torch, kind = cast(_Torch, _TORCH), type_of(item)
    if kind == torch.tensor_type or kind == torch.parameter_type:
        return _read_tensor(batch, torch, item)
    if kind == NDARRAY or is_plain_subclass(kind, NDARRAY):
        array = cast(NumPyArray, item)
        if write and not array.flags & WRITEABLE:
            return NULL
        return describe(batch, item, array.data, array.dtype, array.rank, array.shape, array.strides, 1)
    return (
        _read_tensor(batch, torch, item) if torch.tensor_type and is_plain_subclass(kind, torch.tensor_type) else NULL
    )


def is_plain_subclass(kind: Object, base: Object) -> bool:
    """Whether `kind` derives from `base`, which is NumPy's array or torch's, and can be read as that."""
    if not c.PyType_IsSubtype(kind, base):
        return False
    verdict = c.PyObject_GetItem(_PLAIN_SUBCLASSES, kind)
    if not verdict and c.PyErr_ExceptionMatches(c.TYPE_ERROR):  # a class that cannot be hashed
        c.PyErr_Clear()
    c.Py_DecRef(verdict)
    return verdict == c.TRUE


def describe(
    batch: Batch, item: Object, data: int, dtype: Object, rank: int, shape: Array[int], strides: Array[int], unit: int
) -> Strided:
    found = cast(Strided, reserve(batch, Strided.NBYTES + 2 * rank * WORD))
    if found:
        found.object, found.is_tensor, found.data, found.dtype, found.rank = item, False, data, dtype, rank
        found.gpu, found.shape = 0, cast(Array[int], address(found) + Strided.NBYTES)
        found.strides = cast(Array[int], address(found.shape) + rank * WORD)
        for dim in range(rank):
            found.shape[dim], found.strides[dim] = shape[dim], strides[dim] * unit
    return found


def _read_tensor(batch: Batch, torch: _Torch, item: Object) -> Strided:
    """Null unless the tensor's own storage holds its values as they are, and torch need not see the call."""
    handle = item + ObjectHeader.NBYTES
    # torch's predicates return a C++ bool, of which only the lowest byte counts.
    if (call(torch.is_neg, handle) | call(torch.is_conj, handle)) & 255:
        return NULL
    if call(torch.requires_grad, cast(Array[int], handle)[0]) & 255 and call(torch.is_grad_enabled) & 255:
        return NULL
    batch.is_unrecorded = batch.is_unrecorded or not _may_be_recorded(torch)
    dtype = _dtype_of(batch, torch, item) if batch.is_unrecorded else c.NONE
    if not dtype or dtype == c.NONE:
        return NULL
    tensor, itemsize = local(_DLTensor), cast(DType, dtype).itemsize
    # The export fails for a tensor that has no storage or no strides, such as a sparse one or one inside vmap.
    if call(torch.export, item, tensor) & 255:
        c.PyErr_Clear()
        return NULL
    if (tensor.device_type != _CPU and tensor.device_type != _CUDA) or tensor.rank > MAX_RANK:
        return NULL
    data = tensor.data + tensor.byte_offset
    found = describe(batch, item, data, dtype, tensor.rank, tensor.shape, tensor.strides, itemsize)
    if not found:
        return NULL
    found.is_tensor, found.gpu, end = True, tensor.device + 1 if tensor.device_type == _CUDA else 0, itemsize
    for dim in range(found.rank):
        if found.shape[dim] == 0:
            return found
        end += (found.shape[dim] - 1) * found.strides[dim]
    size, offset = local_words(1), local_words(1)
    if (call(torch.get_storage_size, handle, size) | call(torch.get_storage_offset, handle, offset)) & 255:
        return NULL
    # A storage may have been freed or shrunk.
    return found if data != offset[0] * itemsize and offset[0] * itemsize + end <= size[0] else NULL


def _may_be_recorded(torch: _Torch) -> bool:
    """Whether a tracer, a mode or a transform is at work in this thread, or tensors may have tangents."""
    for position in range(_RECORDING_KEY_COUNT):
        if call(torch.is_key_included, torch.recording_keys[position]) & 255:
            return True
    level = c.PyObject_GetAttr(torch.forward_ad, _CURRENT_LEVEL)
    may_have_tangent = not level or c.PyLong_AsSsize_t(level) >= 0
    c.Py_DecRef(level)
    return may_have_tangent


def _dtype_of(batch: Batch, torch: _Torch, tensor: Object) -> Object:
    code = local_words(1)
    code[0] = 0
    call(torch.get_dtype, tensor + ObjectHeader.NBYTES, code)
    number = code[0] & 127
    if not torch.numpy_dtypes[number]:
        dtype = c.PyObject_GetAttr(tensor, _DTYPE)
        torch.torch_dtypes[number] = dtype
        torch.numpy_dtypes[number] = call_with(batch, _PLAIN_DTYPE, dtype, NULL) if dtype else 0
        c.Py_IncRef(torch.numpy_dtypes[number])
    return torch.numpy_dtypes[number]


def call_with(batch: Batch, function: Object, first: Object, second: Object) -> Object:
    """Call a Python function with one argument, or with two if `second` is not null."""
    given = local_words(2)
    given[0], given[1] = first, second
    return keep(batch, c.PyObject_Vectorcall(function, given, 2 if second else 1, NULL))


def new_tuple(batch: Batch, items: Array[int], length: int) -> Object:
    made = keep(batch, c.PyTuple_New(length))
    for position in range(length if made else 0):
        c.Py_IncRef(items[position])
        cast(Tuple, made).items[position] = items[position]
    return made


def new_integers(batch: Batch, numbers: Array[int], length: int) -> Object:
    made = keep(batch, c.PyTuple_New(length))
    for position in range(length if made else 0):
        number = c.PyLong_FromSsize_t(numbers[position])
        if not number:
            return 0
        cast(Tuple, made).items[position] = number
    return made


def allocate(
    batch: Batch, like: Strided, allocator: Object, rank: int, shape: Array[int], dtype: Object, nbytes: int
) -> Strided:
    """A C-ordered array from `allocator(shape, dtype)`, or if that is None, from the library of `like`."""
    if allocator == c.NONE and not like.is_tensor:
        made = keep(batch, new_array(dtype, rank, shape, nbytes))
        array = cast(NumPyArray, made)
        return (
            describe(batch, made, array.data, array.dtype, array.rank, array.shape, array.strides, 1) if made else NULL
        )
    given = local_words(3)
    given[0] = new_integers(batch, shape, rank)
    if not given[0]:
        return NULL
    if allocator != c.NONE:
        made = call_with(batch, allocator, given[0], dtype)
        return read(batch, made, True) if made else NULL

    torch, data, strides, stride = cast(_Torch, _TORCH), local_words(1), local_words(MAX_RANK), 1
    for dim in range(rank - 1, -1, -1):
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    given[1] = new_integers(batch, strides, rank)
    given[2] = _torch_dtype(batch, torch, dtype) if given[1] else 0
    if not given[2]:
        return NULL
    if like.gpu:
        made = _empty_on_gpu(batch, torch, like, given)
    elif nbytes < HUGE_PAGE_BYTES:
        made = keep(batch, c.PyObject_Vectorcall(torch.empty_strided, given, 3, NULL))
    else:
        made = call_with(batch, _EMPTY_TENSOR, given[0], given[2])
    if not made or call(torch.get_data_ptr, made + ObjectHeader.NBYTES, data) & 255:
        return NULL
    found = describe(batch, made, data[0], dtype, rank, shape, strides, cast(DType, dtype).itemsize)
    if found:
        found.gpu = like.gpu
    return found


def _empty_on_gpu(batch: Batch, torch: _Torch, like: Strided, given: Array[int]) -> Object:
    """`given` are the shape, the strides and the dtype. torch's quick way knows only the current device."""
    arguments = local_words(4)
    arguments[0] = torch.core
    current = keep(batch, c.PyObject_VectorcallMethod(_CURRENT_DEVICE, arguments, 1, NULL))
    if not current:
        return 0
    arguments[1], arguments[2], arguments[3] = given[0], given[1], given[2]
    if c.PyLong_AsSsize_t(current) + 1 == like.gpu:
        arguments[0] = torch.guards
        return keep(batch, c.PyObject_VectorcallMethod(_EMPTY_STRIDED_CUDA, arguments, 4, NULL))
    arguments[0] = like.object
    return keep(batch, c.PyObject_Vectorcall(_EMPTY_BESIDE, arguments, 4, NULL))


def torch_stream(batch: Batch, tensor: Strided) -> Object:
    """The current stream of its GPU, as an `int`."""
    arguments = local_words(2)
    arguments[0], arguments[1] = cast(_Torch, _TORCH).core, keep(batch, c.PyLong_FromSsize_t(tensor.gpu - 1))
    return keep(batch, c.PyObject_VectorcallMethod(_CURRENT_STREAM, arguments, 2, NULL)) if arguments[1] else 0


def _torch_dtype(batch: Batch, torch: _Torch, dtype: Object) -> Object:
    for number in range(16):
        if torch.numpy_dtypes[number] == dtype:
            return torch.torch_dtypes[number]
    return call_with(batch, _TO_TORCH, dtype, NULL)


def mark_written(batch: Batch, destination: Strided) -> bool:
    """Raise the version counter of a tensor that the user passed in, so that autograd notices the write."""
    if not destination.is_tensor:
        return True
    tensors = new_tuple(batch, cast(Array[int], place_of(destination.object)), 1)
    return tensors != 0 and call_with(batch, cast(_Torch, _TORCH).increment_version, tensors, NULL) != 0


class _CuPy(Struct):
    """0 until `connect_cupy` has found the library."""

    array_type: Object


def _empty_cupy(like: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return empty_cupy(like, shape, dtype) if dtype.isnative else None


_CUPY = symbol("cupy", allocate_forever(_CuPy.NBYTES))
_EMPTY_CUPY, _STREAM = python_object("cupy_empty", _empty_cupy), python_object("cupy_stream", cupy_stream)
_DATA, _PTR, _DEVICE, _ID, _SHAPE, _STRIDES = (
    python_object(name, name) for name in ("data", "ptr", "device", "id", "shape", "strides")
)


def connect_cupy() -> None:
    """Let native code read CuPy's arrays, if the program has imported it."""
    cupy: Any = sys.modules.get("cupy")
    # It may be half imported.
    is_whole = hasattr(cupy, "empty") and hasattr(cupy, "cuda")
    if is_whole and _CuPy(_CUPY).array_type != id(cupy.ndarray) and not cupy.cuda.runtime.is_hip:
        _CuPy(_CUPY).array_type = python_object("cupy_array", cupy.ndarray)


def is_cupy(item: Object) -> bool:
    return type_of(item) == cast(_CuPy, _CUPY).array_type


def read_cupy(batch: Batch, item: Object) -> Strided:
    data, device = _get(batch, _get(batch, item, _DATA), _PTR), _get(batch, _get(batch, item, _DEVICE), _ID)
    extents, steps, dtype = _get(batch, item, _SHAPE), _get(batch, item, _STRIDES), _get(batch, item, _DTYPE)
    rank = c.PyTuple_Size(extents) if dtype else -1
    if not 0 <= rank <= MAX_RANK:
        return NULL
    shape, strides = local_words(MAX_RANK), local_words(MAX_RANK)
    for dim in range(rank):
        shape[dim] = c.PyLong_AsSsize_t(c.PyTuple_GetItem(extents, dim))
        strides[dim] = c.PyLong_AsSsize_t(c.PyTuple_GetItem(steps, dim))
    found = describe(batch, item, c.PyLong_AsSsize_t(data), dtype, rank, shape, strides, 1)
    if found:
        found.gpu = c.PyLong_AsSsize_t(device) + 1
    return NULL if c.PyErr_Occurred() else found


def _get(batch: Batch, item: Object, name: Object) -> Object:
    return 0 if c.PyErr_Occurred() else keep(batch, c.PyObject_GetAttr(item, name))


def allocate_cupy(batch: Batch, like: Strided, rank: int, shape: Array[int], dtype: Object) -> Strided:
    given = local_words(3)
    given[0], given[1], given[2] = like.object, new_integers(batch, shape, rank), dtype
    made = keep(batch, c.PyObject_Vectorcall(_EMPTY_CUPY, given, 3, NULL)) if given[1] else 0
    return read_cupy(batch, made) if made and is_cupy(made) else NULL


def stream_of_cupy(batch: Batch, array: Strided) -> Object:
    return call_with(batch, _STREAM, array.object, NULL)
