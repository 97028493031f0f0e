"""How a backend, or a user, gives an operator its kernels."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from opdock.plugin.devices import DeviceInfo
from opdock.plugin.dtypes import dtype_of, kind_of
from opdock.plugin.launches import Launchable
from opdock.plugin.modes import CoreType, OpImplMode, OpIOType

ALIGNMENT = 64
"""Allocations, and the pieces of a workspace, start at multiples of this many bytes."""


UnpackStep = tuple[str | int, ...]
"""An action on an array with its arguments, as in `("transpose", 1, 0)`. `docs/model-format.md` has all."""


class Format:
    """A way to store a tensor.

    Args:
        name: What messages and model files call it. Give it another name whenever its bytes change.
        stored_size: Gives the room that a shape takes, counted in elements of the tensor's own dtype.
        holds_bfloat16: Whether it keeps float32 elements as bfloat16. A model then uses it only for weights
            that lose nothing by that, and `prepack` never does.
        unpacking: Gives, for a `TensorSpec`, the steps that turn the stored bytes back into the elements.
            With it, a model file holds weights in this format. Without it, each load packs them again.
    """

    def __init__(
        self,
        name: str,
        stored_size: Callable[[tuple[int, ...]], int],
        *,
        holds_bfloat16: bool = False,
        unpacking: "Callable[[TensorSpec], Sequence[UnpackStep]] | None" = None,
    ) -> None:
        self.name = name
        self.stored_size = stored_size
        self.holds_bfloat16 = holds_bfloat16
        self.unpacking = unpacking

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> "Format":
        return self  # formats are told apart by identity


ND = Format("ND", math.prod)
"""Plain C order."""


class TensorSpec(NamedTuple):
    """All that is known of a tensor before it has memory."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    format: Format = ND

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.format.stored_size(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.format is ND else f" in {self.format}")


@dataclass(slots=True, unsafe_hash=True)  # not frozen, which would make it four times as slow to create
class Operand:
    """Stands for an input, an output or a piece of the workspace while an operator is tiled."""

    io_type: OpIOType
    position: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    format: Format
    nbytes: int
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, dtype: npt.DTypeLike) -> "Operand":
        """The same bytes as a flat buffer of another dtype."""
        dtype = dtype_of(dtype)
        shape = (self.nbytes // dtype.itemsize,)
        return Operand(self.io_type, self.position, shape, dtype, self.format, self.nbytes, self.offset)


@dataclass
class OpCall:
    """What a tiling function is given. Optional inputs that are absent are None."""

    inputs: tuple[Any, ...]
    outputs: tuple[Operand, ...]
    attrs: Mapping[str, Any]
    device: DeviceInfo
    workspace_size: int = 0
    shapes: Any = None
    """Where the outputs are only bounded: an int64 operand, for the kernels to write their true sizes to."""
    choice: Mapping[str, Any] = field(default_factory=dict)
    """The one of the implementation's `choices` that serves this call. It is empty if there are none."""

    def workspace(self, shape: int | Sequence[int], dtype: npt.DTypeLike) -> Operand:
        """Reserve uninitialised scratch memory that all launches of this call share."""
        sizes: Any = shape if np.iterable(shape) else (shape,)
        plain = [size.item() if isinstance(size, np.generic) else size for size in sizes]
        spec = TensorSpec(tuple(plain), dtype_of(dtype))
        if (
            not all(hasattr(size, "__index__") and size >= 0 for size in plain)
            or kind_of(spec.dtype) not in "biuf"
        ):
            raise ValueError(f"a workspace of {spec} is impossible; give sizes from 0 up, and a real dtype")
        offset = -(-self.workspace_size // ALIGNMENT) * ALIGNMENT
        self.workspace_size = offset + spec.nbytes
        return Operand(OpIOType.WORKSPACE, 0, *spec, spec.nbytes, offset)


@dataclass(slots=True, kw_only=True)
class Tiling:
    """One launch of an operator: which kernel, over how many blocks, with which arguments."""

    key: int = 0
    block_dim: int
    args: Sequence[Operand | int | float | Sequence[int]]
    """One per kernel parameter. A tuple of integers reaches an `In` as int64 tiling data."""
    tail_key: int | None = None
    """Makes the launch sliced: this kernel follows with the same arguments, and does what the body left."""
    tail_block_dim: int = 1
    static: bool = False
    """Whether to compile the arguments in. That is faster to run, and costs a compilation for each shape."""


TilingFunction = Callable[[OpCall], Sequence[Tiling]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Implementation:
    """Kernels for one op type, and the calls that they serve."""

    op_type: str
    kernels: Mapping[int, Launchable]
    """By tiling key. Each is loaded when a call first needs it."""
    tiling: TilingFunction
    """Returns the launches, in order. Not called when every output and updated input is empty."""
    dtypes: Collection[npt.DTypeLike] | None = None
    """The dtypes of the first input that it serves; None serves all."""
    formats: Mapping[str, Format] = field(default_factory=dict)
    """The inputs, by name, that it wants in a format other than ND."""
    attrs: Mapping[str, object] = field(default_factory=dict)
    """The attributes that must have one certain value."""
    impl_mode: OpImplMode = OpImplMode.HIGH_PRECISION
    """The modes that it serves, joined with `|`."""
    deterministic: bool | None = None
    """Whether every run gives the same bits. None says so unless a kernel uses atomics."""
    core_type: CoreType = CoreType.AI_CORE
    one_binary: bool = False
    """Whether to compile all of its kernels together. They must have the same parameters."""
    traceable: bool = False
    """Whether a model may call the tiling with symbolic sizes, which act as integers but are no `int`.

    The model then computes the launches for other sizes by itself, so the tiling must depend only on
    its call.
    """
    choices: Sequence[Mapping[str, Any]] = ()
    """The settings that its tiling may get as `call.choice`: the first, until `autotune` finds a faster."""


class OpRegistry(Protocol):
    """What `opdock_register_ops` fills."""

    def add(self, implementation: Implementation) -> None:
        """Register an implementation. Of those that serve a call, the first one added is chosen."""

    def add_library(self) -> None:
        """Add the portable library, which has an `@od.kernel` for every built-in operator.

        An implementation from `add` comes before the library's, whichever call is made first. Models then
        also get their chains of elementwise operators fused, and unless Conv2D is your own, NHWC images.
        """

    def from_library(self, op_type: str, dtype: npt.DTypeLike, **attrs: Any) -> Implementation:
        """Return one of the library's implementations, so that yours can leave some shapes to its tiling.

        Args:
            op_type: The op type of a built-in operator.
            dtype: The dtype of the first input. The result is limited to it.
            attrs: Any attributes by which the library has several, such as the `mode` of Resize.
                The result is limited to them too.

        Returns:
            The implementation for the default mode and plain tensors. Its tiling keys are below 1000.

        Raises:
            ArgumentError: If the library has none.
        """

    def add_formulas(self) -> None:
        """Make every operator's NumPy formula a kernel of this backend, in `FORMULA_FORM`."""

    def prefer_channels_last(self) -> None:
        """Have models keep their images as NHWC. Otherwise they stay NCHW, unless only NHWC has a kernel."""
