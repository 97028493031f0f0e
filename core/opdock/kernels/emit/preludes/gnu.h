#define OD_INLINE static inline __attribute__((always_inline))

#define OD_NOINLINE static __attribute__((noinline))

#define OD_LIKELY(condition) __builtin_expect(condition, 1)

#define OD_UNROLLED _Pragma("GCC unroll 16")

#define OD_PREFETCH(x, byte) __builtin_prefetch((const void *)((uintptr_t)(x).data + (uintptr_t)(byte)), 0, 2)

/* A vector is one of the compiler's own, which it keeps in a register. */
typedef float od_floats __attribute__((vector_size(4 * OD_LANES)));
typedef od_int32 od_ints __attribute__((vector_size(4 * OD_LANES)));
typedef od_uint32 od_uints __attribute__((vector_size(4 * OD_LANES)));
#define OD_LANE(vector, l) (vector)[l]
#define OD_RETURN_FLOATS(operator) return a operator b
#define OD_RETURN_INTS(operator) return (od_ints)((od_uints)a operator (od_uints)b)
#define OD_RETURN_MASK(operator) return a operator b

/* Subtracting zero keeps -0.0, where adding it would not. */
OD_INLINE od_VECTOR od_splat_VECTOR(od_ELEMENT value) { od_VECTOR zeros = {0}; return value - zeros; }

OD_INLINE od_VECTOR od_select_VECTOR(od_mask mask, od_VECTOR a, od_VECTOR b) {
    return (od_VECTOR)((mask & (od_ints)a) | (~mask & (od_ints)b));
}

OD_INLINE od_floats od_fma_floats(od_floats a, od_floats b, od_floats c) {
#if defined __FMA__ && !defined __clang__ && OD_LANES == 8
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    OD_UNROLLED OD_EACH_LANE(l) c[l] = __builtin_fmaf(a[l], b[l], c[l]);
    return c;
#endif
}

OD_INLINE od_floats od_load_vector_float32(od_buffer x, od_int i) {
    od_floats a;
    __builtin_memcpy(&a, (float *)x.data + i, sizeof a);
    return a;
}

OD_INLINE void od_store_vector_float32(od_buffer y, od_int i, od_floats a) { __builtin_memcpy((float *)y.data + i, &a, sizeof a); }
