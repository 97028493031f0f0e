#pragma OPENCL FP_CONTRACT OFF
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma clang diagnostic ignored "-Wtautological-compare"

typedef char od_int8; typedef short od_int16; typedef int od_int32; typedef long od_int64;
typedef uchar od_uint8; typedef ushort od_uint16; typedef uint od_uint32; typedef ulong od_uint64;

#define OD_INLINE static inline __attribute__((always_inline))
#define OD_NOINLINE OD_INLINE

#define OD_FOR_FLOATS(name) name

/* A block is a work-group. */
#define OD_THREAD (OD_THREADS == 1 ? 0 : (int)get_local_id(0))
#define OD_BARRIER() do { if (OD_THREADS > 1) barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); } while (0)
#define OD_LOCAL __local

/* No pointer serves both kinds of memory, so a buffer has two. Once calls are inlined, the choice is mostly a constant. */
typedef struct { __global char *in_global; __local char *in_local; bool is_local; od_int size; } od_buffer;
#define OD_EITHER(x, for_local, for_global) ((x).is_local ? (for_local) : (for_global))
#define OD_READ(type, x, i) OD_EITHER(x, ((__local type *)(x).in_local)[i], ((__global type *)(x).in_global)[i])
#define OD_WRITE(type, y, i, value) OD_EITHER(y, ((__local type *)(y).in_local)[i] = (value), ((__global type *)(y).in_global)[i] = (value))
OD_INLINE od_buffer od_local_buffer(__local char *start, od_int size) { od_buffer x = {0, start, true, size}; return x; }
OD_INLINE od_buffer od_global_buffer(__global char *start, od_int size) { od_buffer x = {start, 0, false, size}; return x; }

#define OD_RETURN_SWAPPED(type, swap) \
    mem_fence(CLK_GLOBAL_MEM_FENCE); \
    type old = OD_EITHER(y, swap((__local type *)y.in_local + i, expected, value), swap((__global type *)y.in_global + i, expected, value)); \
    mem_fence(CLK_GLOBAL_MEM_FENCE); \
    return old

OD_INLINE uint od_compare_and_swap32(od_buffer y, od_int i, uint expected, uint value) { OD_RETURN_SWAPPED(uint, atomic_cmpxchg); }

#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
OD_INLINE ulong od_compare_and_swap64(od_buffer y, od_int i, ulong expected, ulong value) { OD_RETURN_SWAPPED(ulong, atom_cmpxchg); }

/* The slots of `arguments` hold byte offsets into the memories that follow the other parameters.
   `fault` is a queue's record of its first failure. While it is set, a block does nothing. */
typedef struct { int is_set, launch; od_int batch, block, failure, shown[4]; } od_fault;
#define OD_ENTRY __kernel __attribute__((reqd_work_group_size(OD_THREADS, 1, 1))) void
#define OD_ENTRY_PARAMETERS __global od_fault *fault, od_int batch, int launch, __global const od_int *arguments, \
    od_int first_block, od_int count, __local od_int *local_words, od_int local_bytes
#define OD_BUFFER_PARAMETER(word) , __global char *memory_##word
#define OD_BUFFER_ARGUMENT(word) od_global_buffer(memory_##word + arguments[word], arguments[word + 1])
#define OD_ENTER(block) \
    od_block block = {first_block + get_group_id(0), count, local_bytes, 0, (__local char *)(local_words + OD_WIDTH), local_words}; \
    if (od_broadcast_int(&block, OD_THREAD == 0 && atomic_or(&fault->is_set, 0))) return
#define OD_LEAVE(block) od_report(&block, fault, batch, launch)
OD_INLINE void od_report(od_block *block, __global od_fault *fault, od_int batch, int launch) {
    if (!block->failure || atomic_xchg(&fault->is_set, 1)) return;
    fault->batch = batch, fault->launch = launch, fault->block = block->index, fault->failure = block->failure;
    for (int i = 0; i < 4; i++) fault->shown[i] = block->shown[i];
}
