#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#if defined __FAST_MATH__ || __FINITE_MATH_ONLY__ || __ASSOCIATIVE_MATH__
#error "kernels need exact floats; leave out -ffast-math and its parts"
#endif

typedef int8_t od_int8; typedef int16_t od_int16; typedef int32_t od_int32; typedef int64_t od_int64;
typedef uint8_t od_uint8; typedef uint16_t od_uint16; typedef uint32_t od_uint32; typedef uint64_t od_uint64;

#define OD_INLINE static inline

#define OD_NOINLINE static

/* A block is one thread, and has one kind of memory. */
#define OD_THREAD 0
#define OD_BARRIER() ((void)0)
#define OD_LOCAL

typedef struct { char *data; od_int size; } od_buffer;
#define OD_READ(type, x, i) (((const type *)(x).data)[i])
#define OD_WRITE(type, y, i, value) (((type *)(y).data)[i] = (value))
OD_INLINE od_buffer od_local_buffer(char *start, od_int size) { od_buffer local = {start, size}; return local; }

/* C99 has no atomics, so this is the one extension. Only a kernel with atomics needs it. */
#define od_compare_and_swap32(y, i, expected, value) __sync_val_compare_and_swap((od_uint32 *)(y).data + (i), expected, value)
#define od_compare_and_swap64(y, i, expected, value) __sync_val_compare_and_swap((od_uint64 *)(y).data + (i), expected, value)

/* An entry point runs one block. It returns 0, or the number of a failure, whose integers it leaves in `shown`. */
#define OD_ENTRY od_int
#define OD_ENTRY_PARAMETERS const od_int *arguments, od_int index, od_int count, char *local, od_int local_bytes, od_int *shown
#define OD_BUFFER_PARAMETER(word)
#define OD_BUFFER_ARGUMENT(word) (od_buffer){(char *)(uintptr_t)arguments[word], arguments[word + 1]}
#define OD_ENTER(block) od_block block = {index, count, local_bytes, 0, local, 0, 0, {0}}
#define OD_LEAVE(block) for (int i = 0; block.failure && i < 4; i++) shown[i] = block.shown[i]; return block.failure
