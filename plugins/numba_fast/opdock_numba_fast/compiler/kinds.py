"""The kernel language's values as Numba types."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.datamodel import models, register_default
from numba.core.imputils import lower_constant

from opdock_numba_fast.compiler.extension import F32, F64, I1, I64, POINTER, is_scalar


class Kind(types.Type):
    """A type whose name says all that there is to it."""

    def __init__(self, name: str, width: int, llvm_type: Any) -> None:
        super().__init__(f"{name}<{width}>")
        self.width = width
        self.llvm_type = llvm_type


class VectorKind(Kind):
    def __init__(self, width: int) -> None:
        super().__init__("vector", width, ir.VectorType(F32, width))

    def unify(self, context: Any, other: Any) -> "ScalarOrVectorKind | None":
        return ScalarOrVectorKind(self.width) if is_scalar(other) else None


class ScalarOrVectorKind(VectorKind):
    """Its lanes, its scalar, and whether it is a vector. While it is a scalar, every lane holds that."""

    def __init__(self, width: int) -> None:
        fields = ir.LiteralStructType([ir.VectorType(F32, width), F64, I1])
        Kind.__init__(self, "vector_or_scalar", width, fields)

    def unify(self, context: Any, other: Any) -> "ScalarOrVectorKind | None":
        return self if is_scalar(other) or isinstance(other, VectorKind) else None


class MaskKind(Kind):
    def __init__(self, width: int) -> None:
        super().__init__("mask", width, ir.VectorType(I1, width))

    def unify(self, context: Any, other: Any) -> "MaskKind | None":
        """A comparison is typed as a bool until Numba has seen that a loop makes its operand a vector."""
        return self if isinstance(other, types.Boolean) else None


class RegistersKind(Kind):
    def __init__(self, rows: int, columns: int, width: int) -> None:
        super().__init__(f"registers[{rows}, {columns}]", width, ir.VectorType(F32, width).as_pointer())
        self.columns = columns


class BufferKind(Kind):
    """An address and a number of elements."""

    def __init__(self, element: np.dtype[Any], writable: bool, width: int) -> None:
        super().__init__(
            f"{'Out' if writable else 'In'}[{element}]", width, ir.LiteralStructType([POINTER, I64])
        )
        self.element = element
        self.writable = writable


class BlockKind(Kind):
    """Its index, the number of blocks, its local memory, a counter of the bytes taken, and their limit."""

    def __init__(self, width: int) -> None:
        super().__init__("block", width, ir.LiteralStructType([I64, I64, POINTER, I64.as_pointer(), I64]))


class DtypeKind(Kind):
    """A dtype constant. Numba's own type for these knows no float16."""

    def __init__(self, element: np.dtype[Any]) -> None:
        super().__init__(f"dtype[{element}]", 0, POINTER)
        self.element = element


class DtypeConstant:
    def __init__(self, element: np.dtype[Any]) -> None:
        self._numba_type_ = DtypeKind(element)


class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Kind) -> None:
        super().__init__(manager, kind, kind.llvm_type)


for _kind in (*Kind.__subclasses__(), ScalarOrVectorKind):
    register_default(_kind)(_Model)
lower_constant(DtypeKind)(lambda context, builder, kind, value: context.get_dummy_value())
