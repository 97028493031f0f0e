/* The operations that emitted kernels call, for every dialect.

   Each paragraph is a definition, and a source gets only those that it needs. A dialect's prelude may define
   any of these names anew. A name that ends in DTYPE or VECTOR is a template: see definitions.py. */

/* Types */

typedef od_int64 od_int;

typedef od_uint16 od_float16;

typedef od_uint16 od_bfloat16;

typedef float od_float32;

typedef double od_float64;

typedef od_uint8 od_bool;

/* Each of a block's threads holds so many lanes of a vector. */
#define OD_LANES (OD_WIDTH / OD_THREADS)

typedef struct { float lane[OD_LANES]; } od_floats;

typedef struct { od_int32 lane[OD_LANES]; } od_ints;

/* A lane of a mask has all of its bits set, or none. */
typedef od_ints od_mask;

#define OD_LANE(vector, l) (vector).lane[l]

/* Neighbouring threads hold neighbouring lanes, so that their accesses coalesce. */
#define OD_LANE_NUMBER(l) ((l) * OD_THREADS + OD_THREAD)

#define OD_EACH_LANE(l) for (int l = 0; l < OD_LANES; l++)

#define OD_RETURN_LANES(type, lane_l) type result = {0}; OD_EACH_LANE(l) OD_LANE(result, l) = (lane_l); return result

typedef struct {
    od_int index, count;
    od_int local_bytes, local_used;
    OD_LOCAL char *local_memory;
    OD_LOCAL od_int *exchange; /* OD_WIDTH words, through which the threads pass values */
    od_int failure, shown[4];  /* the number of the failure, or 0, and the integers of its message */
} od_block;

/* Failures */

OD_INLINE bool od_fail(od_block *block, od_int failure, od_int a, od_int b, od_int c, od_int d) {
    block->failure = failure;
    block->shown[0] = a, block->shown[1] = b, block->shown[2] = c, block->shown[3] = d;
    return true;
}

/* After a parallel loop, all threads must leave if one has failed. */
OD_INLINE bool od_any_thread_failed(od_block *block) {
    bool any = false;
    OD_BARRIER();
    block->exchange[OD_THREAD] = block->failure;
    OD_BARRIER();
    for (int thread = 0; thread < OD_THREADS; thread++) any |= block->exchange[thread] != 0;
    return any;
}

/* Bits */

OD_INLINE od_uintBITS od_bits_of_DTYPE(od_DTYPE x) { return (od_uintBITS)x; }

OD_INLINE od_uint32 od_bits_of_float32(float x) { union { float x; od_uint32 bits; } u; u.x = x; return u.bits; }

OD_INLINE od_uint64 od_bits_of_float64(double x) { union { double x; od_uint64 bits; } u; u.x = x; return u.bits; }

OD_INLINE od_DTYPE od_from_bits_DTYPE(od_uintBITS bits) { return (od_DTYPE)bits; }

OD_INLINE float od_from_bits_float32(od_uint32 bits) { union { float x; od_uint32 bits; } u; u.bits = bits; return u.x; }

OD_INLINE double od_from_bits_float64(od_uint64 bits) { union { double x; od_uint64 bits; } u; u.bits = bits; return u.x; }

/* Scalars */

OD_INLINE od_int od_wrapping_add(od_int a, od_int b) { return (od_int)((od_uint64)a + (od_uint64)b); }

OD_INLINE od_int od_wrapping_subtract(od_int a, od_int b) { return (od_int)((od_uint64)a - (od_uint64)b); }

OD_INLINE od_int od_wrapping_multiply(od_int a, od_int b) { return (od_int)((od_uint64)a * (od_uint64)b); }

/* In C, shifting a negative number to the left is undefined. */
OD_INLINE od_int od_shift_left(od_int a, od_int count) { return (od_int)((od_uint64)a << count); }

OD_INLINE od_int od_absolute(od_int a) { return a < 0 ? -a : a; }

/* C rounds a quotient towards zero, and Python down. Dividing the lowest integer by -1 would trap. */
OD_INLINE od_int od_floor_divide(od_int a, od_int b) {
    if ((a | b) >= 0) return (od_int)((od_uint64)a / (od_uint64)b);
    if (b == -1) return od_wrapping_subtract(0, a);
    return a / b - (a % b != 0 && (a ^ b) < 0);
}

OD_INLINE od_int od_modulo(od_int a, od_int b) {
    if ((a | b) >= 0) return (od_int)((od_uint64)a % (od_uint64)b);
    if (b == -1) return 0;
    return a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0);
}

OD_INLINE od_int od_range_length(od_int start, od_int stop, od_int step) {
    od_int low = step > 0 ? start : stop, high = step > 0 ? stop : start;
    od_uint64 stride = step > 0 ? (od_uint64)step : 0 - (od_uint64)step;
    return low < high ? (od_int)(((od_uint64)high - (od_uint64)low - 1) / stride + 1) : 0;
}

/* Larger numbers are whole already, and PoCL 3 would fold their rounding to nonsense. */
OD_INLINE double od_round(double x) { return fabs(x) < 0x1p52 ? rint(x) : x; }

/* It saturates, and takes NaN to 0. */
OD_INLINE od_int od_truncate(double x) {
    if (x >= 0x1p63) return 0x7FFFFFFFFFFFFFFF;
    return x < -0x1p63 ? -0x7FFFFFFFFFFFFFFF - 1 : x != x ? 0 : (od_int)x;
}

/* Elements. A widened one is a float, a double or an integer, whose cast to a lane or a scalar is right. */

#define od_widen_DTYPE(stored) (stored)

#define od_narrow_DTYPE(value) ((od_DTYPE)(value))

#define od_widen_bool(stored) ((stored) != 0)

#define od_narrow_bool(value) ((od_bool)((value) != 0))

OD_INLINE float od_widen_bfloat16(od_bfloat16 stored) { return od_from_bits_float32((od_uint32)stored << 16); }

OD_INLINE od_bfloat16 od_narrow_bfloat16(float value) {
    od_uint32 bits = od_bits_of_float32(value);
    /* Adding just under a half, and the last kept bit, rounds ties to even. */
    return value != value ? 0x7FC0 : (od_bfloat16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

OD_INLINE float od_widen_float16(od_float16 stored) {
    od_uint32 sign = (od_uint32)(stored & 0x8000) << 16, size = stored & 0x7FFF;
    if (size < 0x0400) return od_from_bits_float32(sign | od_bits_of_float32((float)size * 0x1p-24f));
    return od_from_bits_float32(sign | ((size << 13) + (size < 0x7C00 ? 0x38000000 : 0x70000000)));
}

OD_INLINE od_float16 od_narrow_float16(float value) {
    od_uint32 bits = od_bits_of_float32(value), sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    if (size >= 0x47800000) return (od_float16)(sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00));
    if (size >= 0x38800000) return (od_float16)(sign | (size - 0x38000000 + 0x0FFF + (size >> 13 & 1)) >> 13);
    /* The last bit of 0.5 is worth 2**-24, so adding 0.5 rounds to the units of a subnormal float16. */
    return (od_float16)(sign | (od_bits_of_float32(od_from_bits_float32(size) + 0.5f) - 0x3F000000));
}

/* Buffers */

OD_INLINE od_buffer od_no_buffer(void) { od_buffer none = {0}; return none; }

OD_INLINE od_int od_free_local_bytes(od_block *block) {
    return block->local_bytes > block->local_used ? block->local_bytes - block->local_used : 0;
}

OD_INLINE od_buffer od_local_DTYPE(od_block *block, od_int size) {
    OD_LOCAL char *start = block->local_memory + block->local_used;
    block->local_used += (size * (od_int)sizeof(od_DTYPE) + 63) & -64;
    return od_local_buffer(start, size);
}

OD_INLINE SCALAR od_load_DTYPE(od_buffer x, od_int i) { return (SCALAR)od_widen_DTYPE(OD_READ(od_DTYPE, x, i)); }

OD_INLINE void od_store_DTYPE(od_buffer y, od_int i, SCALAR value) { OD_WRITE(od_DTYPE, y, i, od_narrow_DTYPE(value)); }

#define od_prefetch_DTYPE(x, i) OD_PREFETCH(x, od_wrapping_multiply(i, sizeof(od_DTYPE)))

#define OD_PREFETCH(x, byte) ((void)(x), (void)(byte))

/* Atomics. Each is a loop around the dialect's compare-and-swap. */

OD_INLINE od_DTYPE od_plus_DTYPE(od_DTYPE a, od_DTYPE b) { return (od_DTYPE)((od_uintBITS)a + (od_uintBITS)b); }

OD_INLINE float od_plus_float32(float a, float b) { return a + b; }

OD_INLINE double od_plus_float64(double a, double b) { return a + b; }

/* Of floats that are equal, -0.0 is the lower. */
OD_INLINE bool od_is_above_DTYPE(od_DTYPE a, od_DTYPE b) {
    return a > b || (a == b && od_bits_of_DTYPE(a) < od_bits_of_DTYPE(b));
}

/* `how` is one of + > < =, for the sum, the maximum, the minimum and the new value. */
OD_INLINE od_DTYPE od_update_DTYPE(od_buffer y, od_int i, od_DTYPE value, char how) {
    od_uintBITS expected, seen = 0;
    do {
        od_DTYPE old = od_from_bits_DTYPE(expected = seen), next = value;
        if (how == '+') next = od_plus_DTYPE(old, value);
        if (how == '>' && (old != old || od_is_above_DTYPE(old, value))) next = old;
        if (how == '<' && (old != old || od_is_above_DTYPE(value, old))) next = old;
        seen = od_compare_and_swapBITS(y, i, expected, od_bits_of_DTYPE(next));
    } while (seen != expected);
    return od_from_bits_DTYPE(seen);
}

#define od_atomic_add_DTYPE(y, i, value) ((SCALAR)od_update_DTYPE(y, i, (od_DTYPE)(value), '+'))

#define od_atomic_max_DTYPE(y, i, value) ((SCALAR)od_update_DTYPE(y, i, (od_DTYPE)(value), '>'))

#define od_atomic_min_DTYPE(y, i, value) ((SCALAR)od_update_DTYPE(y, i, (od_DTYPE)(value), '<'))

#define od_atomic_exchange_DTYPE(y, i, value) ((SCALAR)od_update_DTYPE(y, i, (od_DTYPE)(value), '='))

OD_INLINE SCALAR od_atomic_cas_DTYPE(od_buffer y, od_int i, SCALAR expected, SCALAR value) {
    od_uintBITS expected_bits = od_bits_of_DTYPE((od_DTYPE)expected), bits = od_bits_of_DTYPE((od_DTYPE)value);
    return (SCALAR)od_from_bits_DTYPE(od_compare_and_swapBITS(y, i, expected_bits, bits));
}

/* Between threads. The first barrier of each keeps it from overwriting what others are still reading. */

OD_INLINE od_int od_broadcast_int(od_block *block, od_int of_first_thread) {
    OD_BARRIER();
    if (OD_THREAD == 0) block->exchange[0] = of_first_thread;
    OD_BARRIER();
    return block->exchange[0];
}

OD_INLINE double od_broadcast_float(od_block *block, double of_first_thread) {
    return od_from_bits_float64((od_uint64)od_broadcast_int(block, (od_int)od_bits_of_float64(of_first_thread)));
}

/* After this, OD_ANY_LANE reads any lane of two vectors, by its number. A lone thread has them all anyway. */
OD_INLINE void od_share_VECTOR(od_block *block, od_VECTOR first, od_VECTOR second) {
    OD_LOCAL od_ELEMENT *shared = (OD_LOCAL od_ELEMENT *)block->exchange;
    if (OD_THREADS == 1) return;
    OD_BARRIER();
    OD_EACH_LANE(l) shared[OD_LANE_NUMBER(l)] = OD_LANE(first, l);
    OD_EACH_LANE(l) shared[OD_WIDTH + OD_LANE_NUMBER(l)] = OD_LANE(second, l);
    OD_BARRIER();
}

#define OD_ANY_LANE(type, vector, is_second, number) \
    (OD_THREADS == 1 ? OD_LANE(vector, number) : ((OD_LOCAL type *)block->exchange)[(is_second) * OD_WIDTH + (number)])

/* Lane by lane */

#define OD_RETURN_FLOATS(operator) OD_RETURN_LANES(od_floats, OD_LANE(a, l) operator OD_LANE(b, l))

#define OD_RETURN_INTS(operator) \
    OD_RETURN_LANES(od_ints, (od_int32)((od_uint32)OD_LANE(a, l) operator (od_uint32)OD_LANE(b, l)))

#define OD_RETURN_MASK(operator) OD_RETURN_LANES(od_mask, -(OD_LANE(a, l) operator OD_LANE(b, l)))

/* The name of the C library's function for floats. */
#define OD_FOR_FLOATS(name) name##f

OD_INLINE od_VECTOR od_splat_VECTOR(od_ELEMENT value) { OD_RETURN_LANES(od_VECTOR, value); }

OD_INLINE od_ints od_lane_numbers(void) { OD_RETURN_LANES(od_ints, OD_LANE_NUMBER(l)); }

OD_INLINE od_mask od_first_lanes(od_int count) {
    return od_less_ints(od_lane_numbers(), od_splat_ints((od_int32)(count < 0 ? 0 : count < OD_WIDTH ? count : OD_WIDTH)));
}

OD_INLINE od_floats od_add_floats(od_floats a, od_floats b) { OD_RETURN_FLOATS(+); }

OD_INLINE od_floats od_subtract_floats(od_floats a, od_floats b) { OD_RETURN_FLOATS(-); }

OD_INLINE od_floats od_multiply_floats(od_floats a, od_floats b) { OD_RETURN_FLOATS(*); }

OD_INLINE od_floats od_divide_floats(od_floats a, od_floats b) { OD_RETURN_FLOATS(/); }

OD_INLINE od_ints od_add_ints(od_ints a, od_ints b) { OD_RETURN_INTS(+); }

OD_INLINE od_ints od_subtract_ints(od_ints a, od_ints b) { OD_RETURN_INTS(-); }

OD_INLINE od_ints od_multiply_ints(od_ints a, od_ints b) { OD_RETURN_INTS(*); }

OD_INLINE od_ints od_and_ints(od_ints a, od_ints b) { OD_RETURN_INTS(&); }

OD_INLINE od_ints od_or_ints(od_ints a, od_ints b) { OD_RETURN_INTS(|); }

OD_INLINE od_ints od_xor_ints(od_ints a, od_ints b) { OD_RETURN_INTS(^); }

OD_INLINE od_ints od_shift_left_ints(od_ints a, od_ints b) { OD_RETURN_INTS(<<); }

OD_INLINE od_ints od_shift_right_ints(od_ints a, od_ints b) { OD_RETURN_LANES(od_ints, OD_LANE(a, l) >> OD_LANE(b, l)); }

OD_INLINE od_mask od_equal_VECTOR(od_VECTOR a, od_VECTOR b) { OD_RETURN_MASK(==); }

OD_INLINE od_mask od_not_equal_VECTOR(od_VECTOR a, od_VECTOR b) { OD_RETURN_MASK(!=); }

OD_INLINE od_mask od_less_VECTOR(od_VECTOR a, od_VECTOR b) { OD_RETURN_MASK(<); }

OD_INLINE od_mask od_less_equal_VECTOR(od_VECTOR a, od_VECTOR b) { OD_RETURN_MASK(<=); }

OD_INLINE od_mask od_greater_VECTOR(od_VECTOR a, od_VECTOR b) { OD_RETURN_MASK(>); }

OD_INLINE od_mask od_greater_equal_VECTOR(od_VECTOR a, od_VECTOR b) { OD_RETURN_MASK(>=); }

OD_INLINE od_ints od_bit_cast_floats(od_floats a) { union { od_floats a; od_ints bits; } u; u.a = a; return u.bits; }

OD_INLINE od_floats od_bit_cast_ints(od_ints bits) { union { od_floats a; od_ints bits; } u; u.bits = bits; return u.a; }

OD_INLINE od_VECTOR od_select_VECTOR(od_mask mask, od_VECTOR a, od_VECTOR b) {
    OD_RETURN_LANES(od_VECTOR, OD_LANE(mask, l) ? OD_LANE(a, l) : OD_LANE(b, l));
}

OD_INLINE od_ints od_not_ints(od_ints a) { return od_xor_ints(a, od_splat_ints(-1)); }

OD_INLINE od_ints od_negate_ints(od_ints a) { return od_subtract_ints(od_splat_ints(0), a); }

OD_INLINE od_ints od_absolute_ints(od_ints a) { return od_maximum_ints(a, od_negate_ints(a)); }

OD_INLINE od_floats od_negate_floats(od_floats a) {
    return od_bit_cast_ints(od_xor_ints(od_bit_cast_floats(a), od_splat_ints(-0x7FFFFFFF - 1)));
}

OD_INLINE od_floats od_absolute_floats(od_floats a) {
    return od_bit_cast_ints(od_and_ints(od_bit_cast_floats(a), od_splat_ints(0x7FFFFFFF)));
}

/* It gives NaN if either is NaN. */
OD_INLINE od_VECTOR od_maximum_VECTOR(od_VECTOR a, od_VECTOR b) {
    return od_select_VECTOR(od_or_ints(od_greater_VECTOR(a, b), od_not_equal_VECTOR(a, a)), a, b);
}

OD_INLINE od_VECTOR od_minimum_VECTOR(od_VECTOR a, od_VECTOR b) {
    return od_select_VECTOR(od_or_ints(od_less_VECTOR(a, b), od_not_equal_VECTOR(a, a)), a, b);
}

OD_INLINE od_floats od_fma_floats(od_floats a, od_floats b, od_floats c) {
    OD_RETURN_LANES(od_floats, OD_FOR_FLOATS(fma)(OD_LANE(a, l), OD_LANE(b, l), OD_LANE(c, l)));
}

OD_INLINE od_floats od_sqrt_floats(od_floats a) { OD_RETURN_LANES(od_floats, OD_FOR_FLOATS(sqrt)(OD_LANE(a, l))); }

OD_INLINE od_floats od_floor_floats(od_floats a) { OD_RETURN_LANES(od_floats, OD_FOR_FLOATS(floor)(OD_LANE(a, l))); }

/* From 2**23 on a float has no fraction, so adding that rounds a half to even. */
OD_INLINE od_floats od_round_floats(od_floats a) {
    od_floats size = od_absolute_floats(a), whole = od_splat_floats(0x1p23f);
    od_ints sign = od_xor_ints(od_bit_cast_floats(a), od_bit_cast_floats(size));
    od_ints rounded = od_bit_cast_floats(od_subtract_floats(od_add_floats(size, whole), whole));
    return od_select_floats(od_less_floats(size, whole), od_bit_cast_ints(od_or_ints(rounded, sign)), a);
}

/* Adding 1.5 * 2**23 + 127 leaves the biased exponent in the low bits. */
OD_INLINE od_floats od_power_of_two_floats(od_floats a) {
    od_ints biased = od_bit_cast_floats(od_add_floats(a, od_splat_floats(12583039.0f)));
    return od_bit_cast_ints(od_shift_left_ints(biased, od_splat_ints(23)));
}

OD_INLINE od_floats od_convert_ints(od_ints a) { OD_RETURN_LANES(od_floats, (float)OD_LANE(a, l)); }

/* It saturates, and takes NaN to 0. */
OD_INLINE od_int32 od_truncate_lane(float x) {
    return x >= 0x1p31f ? 0x7FFFFFFF : x < -0x1p31f ? -0x7FFFFFFF - 1 : x != x ? 0 : (od_int32)x;
}

OD_INLINE od_ints od_convert_floats(od_floats a) { OD_RETURN_LANES(od_ints, od_truncate_lane(OD_LANE(a, l))); }

OD_INLINE od_int32 od_dot_quads(od_int32 sum, od_int32 a, od_int32 b, bool is_a_signed) {
    od_uint32 total = (od_uint32)sum;
    for (int bit = 0; bit < 32; bit += 8)
        total += (od_uint32)((is_a_signed ? (od_int8)(a >> bit) : a >> bit & 255) * (od_int8)(b >> bit));
    return (od_int32)total;
}

OD_INLINE od_ints od_dot_u8_ints(od_ints sums, od_ints a, od_ints b) {
    OD_RETURN_LANES(od_ints, od_dot_quads(OD_LANE(sums, l), OD_LANE(a, l), OD_LANE(b, l), false));
}

OD_INLINE od_ints od_dot_s8_ints(od_ints sums, od_ints a, od_ints b) {
    OD_RETURN_LANES(od_ints, od_dot_quads(OD_LANE(sums, l), OD_LANE(a, l), OD_LANE(b, l), true));
}

#define od_dot_small_ints od_dot_u8_ints

OD_INLINE void od_clear_VECTOR(od_VECTOR *registers, od_int count) {
    for (od_int i = 0; i < count; i++) registers[i] = od_splat_VECTOR(0);
}

/* Across lanes */

#define OD_PLUS(low, high) ((low) + (high))

#define OD_LARGER(low, high) ((low) > (high) || (low) != (low) ? (low) : (high))

/* The upper half is folded into the lower until one is left: first within each thread, and then across them. */
#define OD_RETURN_FOLDED(type, share, combine) \
    type parts[OD_THREADS]; \
    OD_UNROLLED for (int span = OD_LANES / 2; span > 0; span /= 2) \
        OD_UNROLLED for (int l = 0; l < span; l++) OD_LANE(a, l) = combine(OD_LANE(a, l), OD_LANE(a, l + span)); \
    share(block, a, a); \
    for (int thread = 0; thread < OD_THREADS; thread++) parts[thread] = OD_ANY_LANE(type, a, 0, thread); \
    for (int span = OD_THREADS / 2; span > 0; span /= 2) \
        for (int thread = 0; thread < span; thread++) parts[thread] = combine(parts[thread], parts[thread + span]); \
    return parts[0]

#define OD_UNROLLED

OD_INLINE double od_sum_lanes_floats(od_block *block, od_floats a) { OD_RETURN_FOLDED(float, od_share_floats, OD_PLUS); }

OD_INLINE od_int od_sum_lanes_ints(od_block *block, od_ints a) {
    od_int total = 0;
    od_share_ints(block, a, a);
    for (int lane = 0; lane < OD_WIDTH; lane++) total += OD_ANY_LANE(od_int32, a, 0, lane);
    return total;
}

OD_INLINE SCALAR od_max_lanes_VECTOR(od_block *block, od_VECTOR a) { OD_RETURN_FOLDED(od_ELEMENT, od_share_VECTOR, OD_LARGER); }

OD_INLINE SCALAR od_lane_VECTOR(od_block *block, od_VECTOR a, od_int lane) {
    od_share_VECTOR(block, a, a);
    return OD_ANY_LANE(od_ELEMENT, a, 0, lane);
}

OD_INLINE od_VECTOR od_shift_lanes_VECTOR(od_block *block, od_VECTOR a, od_int distance, od_VECTOR fill) {
    od_share_VECTOR(block, a, a);
    OD_EACH_LANE(l)
        if (distance <= OD_LANE_NUMBER(l) && distance > OD_LANE_NUMBER(l) - OD_WIDTH)
            OD_LANE(fill, l) = OD_ANY_LANE(od_ELEMENT, a, 0, OD_LANE_NUMBER(l) - distance);
    return fill;
}

OD_INLINE od_VECTOR od_cumsum_lanes_VECTOR(od_block *block, od_VECTOR a) {
    /* Adding 0.0 would change -0.0. */
    for (int distance = 1; distance < OD_WIDTH; distance *= 2)
        a = od_add_VECTOR(a, od_shift_lanes_VECTOR(block, a, distance, od_splat_VECTOR((od_ELEMENT)-0.0f)));
    return a;
}

OD_INLINE void od_interleave_VECTOR(od_block *block, od_VECTOR a, od_VECTOR b, od_VECTOR *low, od_VECTOR *high) {
    od_VECTOR halves[2] = {a, b};
    od_share_VECTOR(block, a, b);
    for (int side = 0; side < 2; side++)
        OD_EACH_LANE(l) {
            int number = side * OD_WIDTH + OD_LANE_NUMBER(l);
            OD_LANE(halves[side], l) = number % 2 ? OD_ANY_LANE(od_ELEMENT, b, 1, number / 2) : OD_ANY_LANE(od_ELEMENT, a, 0, number / 2);
        }
    *low = halves[0], *high = halves[1];
}

/* Vectors in memory. Lanes that a mask leaves out touch no memory, and load as 0. */

#define od_load_lane_DTYPE(x, i) ((od_ELEMENT)od_widen_DTYPE(OD_READ(od_DTYPE, x, i)))

OD_INLINE od_VECTOR od_load_vector_DTYPE(od_buffer x, od_int i) {
    OD_RETURN_LANES(od_VECTOR, od_load_lane_DTYPE(x, i + OD_LANE_NUMBER(l)));
}

OD_INLINE void od_store_vector_DTYPE(od_buffer y, od_int i, od_VECTOR a) {
    OD_EACH_LANE(l) OD_WRITE(od_DTYPE, y, i + OD_LANE_NUMBER(l), od_narrow_DTYPE(OD_LANE(a, l)));
}

#define od_stream_DTYPE od_store_vector_DTYPE

OD_NOINLINE od_VECTOR od_load_strided_masked_DTYPE(od_buffer x, od_int i, od_int stride, od_mask mask) {
    OD_RETURN_LANES(od_VECTOR, OD_LANE(mask, l) ? od_load_lane_DTYPE(x, i + OD_LANE_NUMBER(l) * stride) : 0);
}

#define od_load_vector_masked_DTYPE(x, i, mask) od_load_strided_masked_DTYPE(x, i, 1, mask)

OD_NOINLINE void od_store_vector_masked_DTYPE(od_buffer y, od_int i, od_VECTOR a, od_mask mask) {
    OD_EACH_LANE(l) if (OD_LANE(mask, l)) OD_WRITE(od_DTYPE, y, i + OD_LANE_NUMBER(l), od_narrow_DTYPE(OD_LANE(a, l)));
}

OD_INLINE od_VECTOR od_load_vector_first_DTYPE(od_buffer x, od_int i, od_int count) {
    return OD_LIKELY(count >= OD_WIDTH) ? od_load_vector_DTYPE(x, i) : od_load_vector_masked_DTYPE(x, i, od_first_lanes(count));
}

OD_INLINE void od_store_vector_first_DTYPE(od_buffer y, od_int i, od_VECTOR a, od_int count) {
    if (OD_LIKELY(count >= OD_WIDTH)) od_store_vector_DTYPE(y, i, a);
    else od_store_vector_masked_DTYPE(y, i, a, od_first_lanes(count));
}

#define OD_LIKELY(condition) (condition)

OD_INLINE od_VECTOR od_gather_masked_DTYPE(od_buffer x, od_int i, od_ints offsets, od_mask mask) {
    OD_RETURN_LANES(od_VECTOR, OD_LANE(mask, l) ? od_load_lane_DTYPE(x, i + OD_LANE(offsets, l)) : 0);
}

#define od_gather_DTYPE(x, i, offsets) od_gather_masked_DTYPE(x, i, offsets, od_splat_ints(-1))

/* Of lanes with one offset the last must win, so among several threads the others do not store. */
OD_INLINE void od_scatter_masked_DTYPE(od_block *block, od_buffer y, od_int i, od_ints offsets, od_VECTOR a, od_mask mask) {
    od_share_ints(block, offsets, mask);
    OD_EACH_LANE(l) {
        bool stores = OD_LANE(mask, l) != 0;
        for (int later = OD_LANE_NUMBER(l) + 1; OD_THREADS > 1 && later < OD_WIDTH; later++)
            stores &= !OD_ANY_LANE(od_int32, mask, 1, later) || OD_ANY_LANE(od_int32, offsets, 0, later) != OD_LANE(offsets, l);
        if (stores) OD_WRITE(od_DTYPE, y, i + OD_LANE(offsets, l), od_narrow_DTYPE(OD_LANE(a, l)));
    }
}

#define od_scatter_DTYPE(block, y, i, offsets, a) od_scatter_masked_DTYPE(block, y, i, offsets, a, od_splat_ints(-1))

/* Quads */

/* It reads the four bytes from number `first` on, of the `count` that start at `i`. */
OD_INLINE od_int32 od_read_quad(od_buffer x, od_int i, int first, od_int count) {
    od_uint32 quad = 0;
    for (int byte = 0; byte < 4 && first + byte < count; byte++)
        quad |= (od_uint32)OD_READ(od_uint8, x, i + first + byte) << 8 * byte;
    return (od_int32)quad;
}

OD_INLINE od_ints od_splat_quad_DTYPE(od_buffer x, od_int i) { return od_splat_ints(od_read_quad(x, i, 0, 4)); }

OD_INLINE od_ints od_load_quads_first_DTYPE(od_buffer x, od_int i, od_int count) {
    OD_RETURN_LANES(od_ints, od_read_quad(x, i, 4 * OD_LANE_NUMBER(l), count));
}

#define od_load_quads_DTYPE(x, i) od_load_quads_first_DTYPE(x, i, 4 * OD_WIDTH)

OD_INLINE void od_store_quads_first_DTYPE(od_buffer y, od_int i, od_ints quads, od_int count) {
    OD_EACH_LANE(l)
        for (int byte = 0, at = 4 * OD_LANE_NUMBER(l); byte < 4 && at + byte < count; byte++)
            OD_WRITE(od_uint8, y, i + at + byte, (od_uint8)(OD_LANE(quads, l) >> 8 * byte));
}

#define od_store_quads_DTYPE(y, i, quads) od_store_quads_first_DTYPE(y, i, quads, 4 * OD_WIDTH)

/* Entry points. `arguments` are a launch's packed words. */

#define OD_INT_ARGUMENT(word) arguments[word]

#define OD_FLOAT_ARGUMENT(word) od_from_bits_float64((od_uint64)arguments[word])

#define OD_BOOL_ARGUMENT(word) (arguments[word] != 0)
