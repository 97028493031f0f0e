"""A model's constants on its device."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opdock import ops
from opdock.graph.ir.building import WEIGHTS_PREFIX, inverse_permutation
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.mapped_files import MappedArray
from opdock.graph.ir.nodes import Value, in_order
from opdock.graph.ir.own_operators import VIEWS, reinterpret, view
from opdock.graph.programs.sharing import shared_with_device
from opdock.operators.definition import Array
from opdock.operators.operator import converted
from opdock.operators.planner import Planner
from opdock.plugin import ALIGNMENT, ND, Format, TensorSpec, UnpackStep
from opdock.runtime.streams.stream import Stream
from opdock.runtime.support.weak import WeakValues
from opdock.runtime.tensors.tensor import Tensor

LARGE_BYTES = 2**16
"""From this size on, a constant is worth using where it lies, or storing in half the room."""
CHECKED_AT_ONCE = 2**16
"""So many elements are tested for bfloat16 at a time. Other weights then fail in the first piece."""
MAX_STEPS_FROM_WEIGHTS, MAX_FORMS = 16, 4
"""A constant counts as weights if it is folded from some in this many steps, and is at most `MAX_FORMS` times
as large. No more forms of them than that are kept, since a model may fold a new one for each size."""


class Form(NamedTuple):
    """What some of a model's weights have become on the device."""

    tensor: Tensor
    key: str
    """The key of the constant that the tensor holds."""
    inverse_steps: list[UnpackStep] | None
    """The steps that may turn that constant back into the weights, or None if more than they went into it."""


class StoredWeights(NamedTuple):
    """What a model file has of the work that a device would otherwise do on the weights."""

    forms: Mapping[tuple[str | None, str], tuple[MappedArray, list[UnpackStep]]] = {}
    """By a constant's key and a format's name, its bytes in that format, and the steps that unpack those."""
    is_exact: Mapping[str | None, bool] = {}


class Weights:
    """Uploads and packs each constant once. If it is in a file, only the packed form stays in memory.

    The model's own weights stay on the device. Another constant lives for as long as a program uses it.
    """

    def __init__(self, planner: Planner, stored: StoredWeights) -> None:
        self._stored = stored.forms
        self._planner = planner
        self._device = planner.device
        self._tensors: WeakValues[tuple[str | None, Format], Tensor] = WeakValues()
        self.kept: dict[str, list[Form]] = {}
        """The forms that each of the model's weights has become, such as its transpose or its parts."""
        self.is_exact = dict(stored.is_exact)
        """By the key of each constant that was tested, whether bfloat16 holds it exactly."""

    def lossless_format(self, constant: Value, formats: list[Format]) -> Format:
        """Return the first of these formats that loses nothing of a constant."""
        is_large = constant.spec.nbytes >= LARGE_BYTES
        return next(
            x for x in formats if not x.holds_bfloat16 or (is_large and self.is_exact_in_bfloat16(constant))
        )

    def tensor(self, constant: Value, format: Format, stream: Stream | None) -> Tensor:
        """Return a constant on the device. Any packing runs on the stream, which is idle again afterwards."""
        if (tensor := self._tensors.get((constant.key, format))) is None:
            tensor = self._from_model_file(constant, format)
            if tensor is None:
                tensor = self._packed(constant, format, stream)
                if constant.spec.nbytes >= LARGE_BYTES:
                    self._device._context.pool.trim()
            self._tensors[constant.key, format] = tensor
            if name := _weights_behind(constant):
                form = Form(tensor, str(constant.key), _inverse_steps(constant))
                self.kept[name] = [*self.kept.get(name, ()), form][-MAX_FORMS:]
        return tensor

    def is_exact_in_bfloat16(self, constant: Value) -> bool:
        """Return whether a constant is float32, and the lower 16 bits of each of its elements are 0."""
        while constant.op in (ops.transpose, view):  # these change no element
            constant = constant.inputs[0]
        if constant.dtype != np.float32:
            return False
        if constant.key not in self.is_exact:
            self.is_exact[constant.key] = _is_exact_in_bfloat16(evaluate([constant])[0])
        return self.is_exact[constant.key]

    def _from_model_file(self, constant: Value, format: Format) -> Tensor | None:
        """Return a constant that a model file has in this format, on the file's pages if the device can."""
        spec = constant.spec._replace(format=format)
        if stored := self._stored.get((constant.key, format.name)):
            data, steps = stored
            if data.spec.nbytes != spec.nbytes or steps != unpacking_of(spec):
                return None  # another backend has a format of that name
        elif format is ND and isinstance(constant.mapped, MappedArray) and constant.mapped.file.stays_mapped:
            data = constant.mapped
        else:
            return None
        array = data.read()
        shared = shared_with_device(self._device, array)
        if shared is None and format is ND:
            return None
        return (self._device.tensor(array) if shared is None else shared)._view(0, spec)

    def _packed(self, constant: Value, format: Format, stream: Stream | None) -> Tensor:
        if (plain := self._tensors.get((constant.key, ND))) is None:
            plain = self._uploaded(constant, is_kept=format is ND)
        return converted(self._planner, plain, format, stream)

    def _uploaded(self, constant: Value, *, is_kept: bool) -> Tensor:
        """Return a constant as a plain tensor. One that is kept must not depend on the model's file."""
        if constant.spec.nbytes >= LARGE_BYTES and constant.node is None:
            array = constant.array if is_kept else evaluate([constant])[0]
            is_usable = array is not None and not (is_kept and array.ctypes.data % ALIGNMENT)
            if (
                array is not None
                and is_usable
                and (shared := shared_with_device(self._device, array)) is not None
            ):
                return shared
        # The tensor comes first, so that a constant which is too large is refused quickly.
        tensor = self._device.empty(constant.shape, constant.dtype)
        if constant.mapped:
            flat = tensor.reshape(-1)
            for first, piece in constant.mapped.pieces():
                self._device.copy(flat[first : first + piece.size], piece)
        else:
            # A transpose is a view of the file's pages. Ordering it here unmaps them before the upload.
            self._device.copy(tensor, np.asarray(self._folded(constant), order="C"))
        return tensor

    def _folded(self, constant: Value) -> Array:
        """Compute a constant from the nearest ones on the device, so that a long chain takes linear time."""

        def on_device(value: Value) -> Tensor | None:
            return self._tensors.get((value.key, ND)) if value.is_lazy else None

        needed = in_order([constant], lambda value: value.is_lazy and on_device(value) is None)
        given = {value: tensor.numpy() for value in needed if (tensor := on_device(value)) is not None}
        return evaluate([constant], given)[0]


def unpacking_of(spec: TensorSpec) -> list[UnpackStep] | None:
    """Return the steps that turn a tensor's bytes into its elements, or None if its format gives none."""
    if spec.format is ND:
        return [("view", spec.dtype.name), ("reshape", *spec.shape)]
    return [*map(tuple, spec.format.unpacking(spec))] if spec.format.unpacking else None


def _inverse_steps(constant: Value) -> list[UnpackStep] | None:
    """Return the steps that undo the transposes, views and casts by which some weights became a constant."""
    steps: list[UnpackStep] = []
    while constant.op in (ops.transpose, ops.cast, *VIEWS):
        source = constant.sources[0]
        if constant.op is ops.transpose:
            perm = constant.attrs["perm"] or range(source.rank)[::-1]
            steps.append(("transpose", *inverse_permutation([axis % source.rank for axis in perm])))
        elif constant.op is view:
            steps.append(("reshape", *source.shape))
        else:
            steps.append(("view" if constant.op is reinterpret else "cast", source.dtype.name))
        constant = source
    return None if constant.node else steps


def _weights_behind(constant: Value) -> str | None:
    """Follow the largest input of each node of a constant, and return the key of the weights behind it."""
    source = constant
    for _ in range(MAX_STEPS_FROM_WEIGHTS):
        if not source.sources:
            break
        source = max(source.sources, key=lambda each: each.spec.size)
    is_weights = bool(source.key and source.key.startswith(WEIGHTS_PREFIX))
    return source.key if is_weights and constant.spec.size <= MAX_FORMS * source.spec.size else None


def _is_exact_in_bfloat16(array: Array) -> bool:
    pieces = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=CHECKED_AT_ONCE)
    # Narrowing may change a NaN's bits, even where the lower half is 0.
    return not any((x.view(np.uint32) & 0xFFFF).any() or np.isnan(x).any() for x in map(np.asarray, pieces))
