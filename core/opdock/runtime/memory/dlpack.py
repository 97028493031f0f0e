"""Exchange arrays in host memory with other libraries through DLPack.

NumPy does the exchange, but knows no bfloat16. So such an array passes through NumPy as uint16, and the
type code in its capsule is changed on the way. The structures below are those of `dlpack.h`, version 1.
"""

import ctypes
from typing import Any

import numpy as np

from opdock.plugin import dtype_of
from opdock.plugin.dtypes import dtype_name

Array = np.ndarray[Any, Any]

CPU_DEVICE = (1, 0)
"""The device type kDLCPU, and the device's id."""
READ_ONLY, IS_COPIED = 1, 2
"""The flags which say that a consumer must not write, and that the memory was copied for it alone."""

_UINT_CODE, _BFLOAT_CODE = 1, 4


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


# Prototypes of our own, since the attributes of ctypes.pythonapi are shared with every other library.
_capsule_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_capsule(array: Array, flags: int, **options: Any) -> Any:
    """Return a DLPack capsule that shares the array's memory and keeps the array alive.

    `options` are the keywords of `__dlpack__`. If they ask for an unversioned capsule, it has no `flags`.
    """
    is_bfloat16 = dtype_name(array.dtype) == "bfloat16"
    capsule = (array.view(np.uint16) if is_bfloat16 else array).__dlpack__(**options)
    if is_bfloat16 and (tensor := _tensor_in(capsule)):
        tensor.type_code = _BFLOAT_CODE
    if managed := _versioned_in(capsule):
        managed.flags |= flags
    return capsule


def view_of(producer: Any, *, copy: bool | None = None) -> Array:
    """Return an array on the memory that a DLPack object exports to the host, and keep that memory alive.

    The producer may export a copy unless `copy` is False.
    Raises what `np.from_dlpack` and the producer raise, which is usually BufferError.
    """
    if hasattr(producer, "resolve_neg"):  # torch negates lazily, and exports the values without their sign
        producer = producer.resolve_neg()
    relabelled = _Bfloat16AsUint16(producer, copy)
    array = np.from_dlpack(relabelled)
    return array.view(dtype_of("bfloat16")) if relabelled.was_bfloat16 else array


class _Bfloat16AsUint16:
    """A producer that hands on the capsule of another, with bfloat16 labelled as uint16."""

    def __init__(self, producer: Any, copy: bool | None) -> None:
        self._producer, self._copy = producer, copy
        self.was_bfloat16 = False

    def __dlpack__(self, /, **options: Any) -> Any:
        if options:  # NumPy tries again with none for an old producer, but not if it was given `copy` itself
            options["copy"] = self._copy
        capsule = self._producer.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if tensor and (tensor.type_code, tensor.bits) == (_BFLOAT_CODE, 16):
            tensor.type_code = _UINT_CODE
            self.was_bfloat16 = True
        return capsule


def _versioned_in(capsule: object) -> _DLManagedTensorVersioned | None:
    if not _capsule_is_named(capsule, b"dltensor_versioned"):
        return None
    managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    return managed if managed.major == 1 else None  # another major version may have another layout


def _tensor_in(capsule: object) -> _DLTensor | None:
    """Return the capsule's description of its tensor, or None if it is no capsule that we know."""
    if managed := _versioned_in(capsule):
        tensor: _DLTensor = managed.dl_tensor
        return tensor
    if _capsule_is_named(capsule, b"dltensor"):  # the unversioned structure begins with the tensor
        return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return None
