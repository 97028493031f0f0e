"""Conversions between float32 and float16, for a processor that has no instruction for them.

LLVM then calls two functions of a C compiler's support library, which a Python process does not export. So
an object for such a processor carries its own. All else that LLVM calls, such as `fmaf`, is in the C library.
"""

from opdock_numba_fast.machine import Processor

_CONVERSIONS = """
; No call of these exists until instructions are selected, so this list keeps them in the object.
@llvm.compiler.used = appending global [2 x ptr] [ptr @__extendhfsf2, ptr @__truncsfhf2],
    section "llvm.metadata"

define internal float @__extendhfsf2(half %value) nounwind {
  %short = bitcast half %value to i16
  %bits = zext i16 %short to i32
  %magnitude = and i32 %bits, u0x7FFF
  %aligned = shl i32 %magnitude, 13

  ; A normal number needs only the other bias of its exponent, which is 112 more.
  %normal = add i32 %aligned, u0x38000000
  %infinite_or_nan = or i32 %aligned, u0x7F800000

  ; A subnormal one counts units of 2**-24.
  %units = sitofp i32 %magnitude to float
  %scaled = fmul float %units, 0x3E70000000000000
  %subnormal = bitcast float %scaled to i32

  %is_subnormal = icmp ult i32 %magnitude, u0x0400
  %is_finite = icmp ult i32 %magnitude, u0x7C00
  %finite = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %unsigned = select i1 %is_finite, i32 %finite, i32 %infinite_or_nan
  %short_sign = and i32 %bits, u0x8000
  %sign = shl i32 %short_sign, 16
  %signed = or i32 %unsigned, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define internal half @__truncsfhf2(float %value) nounwind {
  %bits = bitcast float %value to i32
  %magnitude = and i32 %bits, u0x7FFFFFFF

  ; A normal number loses 13 bits. Adding just under a half, and the last kept bit, rounds ties to even.
  %kept = lshr i32 %magnitude, 13
  %last_kept = and i32 %kept, 1
  %rebiased = sub i32 %magnitude, u0x38000000
  %nearly_half = add i32 %rebiased, u0x0FFF
  %carried = add i32 %nearly_half, %last_kept
  %normal = lshr i32 %carried, 13

  ; The last bit of 0.5 is worth 2**-24, so adding 0.5 rounds a subnormal one to its units.
  %absolute = bitcast i32 %magnitude to float
  %sum = fadd float %absolute, 0.5
  %sum_bits = bitcast float %sum to i32
  %subnormal = sub i32 %sum_bits, u0x3F000000

  %payload = and i32 %kept, u0x03FF
  %nan = or i32 %payload, u0x7E00

  %is_subnormal = icmp ult i32 %magnitude, u0x38800000
  %is_too_large = icmp uge i32 %magnitude, u0x47800000
  %is_nan = icmp ugt i32 %magnitude, u0x7F800000
  %finite = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %number = select i1 %is_too_large, i32 u0x7C00, i32 %finite
  %unsigned = select i1 %is_nan, i32 %nan, i32 %number
  %upper = lshr i32 %bits, 16
  %sign = and i32 %upper, u0x8000
  %signed = or i32 %unsigned, %sign
  %short = trunc i32 %signed to i16
  %result = bitcast i16 %short to half
  ret half %result
}
"""


def missing_conversions(processor: Processor) -> str:
    """Return the assembly of the two conversions, or nothing if the processor has instructions for them."""
    return _CONVERSIONS if processor.is_x86 and not processor.has("f16c") else ""
