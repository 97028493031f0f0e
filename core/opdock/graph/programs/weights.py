"""A model's constants on its device."""

import numpy as np

from opdock import ops
from opdock.graph.ir.building import WEIGHTS_PREFIX
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Value, in_order
from opdock.graph.ir.own_operators import view
from opdock.graph.programs.sharing import shared_with_device
from opdock.operators.definition import Array
from opdock.operators.operator import converted
from opdock.operators.planner import Planner
from opdock.plugin import ALIGNMENT, ND, Format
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


class Weights:
    """Uploads and packs each constant once. If it is in a file, only the packed form stays in memory.

    The model's own weights stay on the device. Another constant lives for as long as a program uses it.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._device = planner.device
        self._tensors: WeakValues[tuple[str | None, Format], Tensor] = WeakValues()
        self.kept: dict[str, list[Tensor]] = {}
        """The tensors that each of the model's weights has become, such as its transpose or its parts."""
        self._is_exact: dict[str | None, bool] = {}

    def lossless_format(self, constant: Value, formats: list[Format]) -> Format:
        """Return the first of these formats that loses nothing of a constant."""
        is_large = constant.spec.nbytes >= LARGE_BYTES
        return next(
            x for x in formats if not x.holds_bfloat16 or (is_large and self.is_exact_in_bfloat16(constant))
        )

    def tensor(self, constant: Value, format: Format, stream: Stream | None) -> Tensor:
        """Return a constant on the device. Any packing runs on the stream, which is idle again afterwards."""
        if (tensor := self._tensors.get((constant.key, format))) is None:
            plain = self._tensors.get((constant.key, ND))
            if plain is None:
                plain = self._uploaded(constant, is_kept=format is ND)
            tensor = self._tensors[constant.key, format] = converted(self._planner, plain, format, stream)
            del plain
            if name := _weights_behind(constant):
                self.kept[name] = [*self.kept.get(name, ()), tensor][-MAX_FORMS:]
            if constant.spec.nbytes >= LARGE_BYTES:
                self._device._context.pool.trim()
        return tensor

    def is_exact_in_bfloat16(self, constant: Value) -> bool:
        """Return whether a constant is float32, and the lower 16 bits of each of its elements are 0."""
        while constant.op in (ops.transpose, view):  # these change no element
            constant = constant.inputs[0]
        if constant.dtype != np.float32:
            return False
        if constant.key not in self._is_exact:
            self._is_exact[constant.key] = _is_exact_in_bfloat16(evaluate([constant])[0])
        return self._is_exact[constant.key]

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
