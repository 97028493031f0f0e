"""Convert between a buffer's elements and the scalars or lanes that a kernel computes with."""

from opdock.kernels.ir import Type
from opdock_numba_fast.codegen.writer import Term, Writer, splat_constant, with_elements

_FLOATS = {Type.FLOAT16_BUFFER: "half", Type.FLOAT32_BUFFER: "float", Type.FLOAT64_BUFFER: "double"}


def element_type(buffer: Type) -> str:
    """Return the type of a buffer's elements. A bfloat16 is an integer, or LLVM would call a library."""
    return _FLOATS.get(buffer) or f"i{8 * buffer.dtype.itemsize}"


def widened(out: Writer, stored: Term, buffer: Type) -> Term:
    """Return what was loaded as an int64 or a float64, or as int32 or float32 lanes."""
    is_vector = stored.type[0] == "<"
    if buffer is Type.BFLOAT16_BUFFER:
        bits = out.binary("shl", out.cast("zext", stored, with_elements(stored, "i32")), 16)
        stored = out.cast("bitcast", bits, with_elements(stored, "float"))
    if buffer.element is Type.FLOAT:
        if buffer is Type.FLOAT16_BUFFER:
            stored = out.cast("fpext", stored, with_elements(stored, "float"))
        return stored if is_vector else out.cast("fpext", stored, "double")
    if buffer is Type.BOOL_BUFFER:  # any byte but 0 is true, as in NumPy
        stored = out.compare("icmp ne", stored, 0)
    if is_vector and buffer.dtype.itemsize == 8:
        return out.cast("trunc", stored, with_elements(stored, "i32"))
    return out.cast(
        "sext" if buffer.dtype.kind == "i" else "zext",
        stored,
        with_elements(stored, "i32" if is_vector else "i64"),
    )


def narrowed(out: Writer, value: Term, buffer: Type) -> Term:
    """Return a scalar or a vector as a buffer stores it: rounded, or wrapped around."""
    stored_type = with_elements(value, element_type(buffer))
    if buffer is Type.BOOL_BUFFER:
        return out.cast("zext", out.compare("icmp ne", value, 0), stored_type)
    if buffer.element is Type.INT:
        return out.cast("sext" if buffer.dtype.itemsize == 8 else "trunc", value, stored_type)
    if value.type == "double" and buffer.dtype.itemsize == 2:
        # The fence keeps LLVM from merging the two roundings into one, which processors lack.
        value = out.intrinsic("arithmetic.fence", "float", out.cast("fptrunc", value, "float"))
    if buffer is not Type.BFLOAT16_BUFFER:
        return out.cast("fptrunc", value, stored_type)
    bits = out.cast("bitcast", value, with_elements(value, "i32"))
    to_even = out.binary("add", out.binary("and", out.binary("lshr", bits, 16), 1), 0x7FFF)
    is_nan = out.compare("fcmp uno", value, value)
    rounded = out.select(is_nan, splat_constant(bits.type, 0x7FC00000), out.binary("add", bits, to_even))
    return out.cast("trunc", out.binary("lshr", rounded, 16), stored_type)
