// Housekeeping on arrays of any element type, off the hot path. Threads stride over the elements.
//
// CuPy could do these, but it would compile each pair of types at first use, against CUDA's headers.
#include "common/elements.cuh"
#include "common/philox.cuh"
#include "common/threads.cuh"

INLINE i64 first_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE i64 index_stride() { return i64(gridDim.x) * blockDim.x; }

struct ConvertArgs {
    i64 source;  // addresses, since these arrays need not be contiguous
    i64 target;
    i64 shape[4];
    i64 source_strides[4];  // in bytes
    i64 target_strides[4];
    int source_type;
    int target_type;
};

// target[...] = source
extern "C" __global__ void convert(const __grid_constant__ ConvertArgs args) {
    const i64 count = args.shape[0] * args.shape[1] * args.shape[2] * args.shape[3];
    for (i64 i = first_index(); i < count; i += index_stride()) {
        i64 rest = i, source = args.source, target = args.target;
        for (int axis = 3; axis >= 0 && rest; --axis) {
            source += rest % args.shape[axis] * args.source_strides[axis];
            target += rest % args.shape[axis] * args.target_strides[axis];
            rest /= args.shape[axis];
        }
        const void* from = reinterpret_cast<const void*>(source);
        void* to = reinterpret_cast<void*>(target);
        if (args.target_type <= F64) write_real(to, args.target_type, read_as<double>(from, args.source_type));
        else write_integer(to, args.target_type, read_as<i64>(from, args.source_type));
    }
}

struct ExtremesArgs {
    const void* values;
    void* out;  // two int64
    i64 count;
    int type;
    int item_bytes;
};

// The minimum and maximum of integers, by one block.
extern "C" __global__ void extremes(const __grid_constant__ ExtremesArgs args) {
    constexpr i64 LOWEST = -0x7fffffffffffffffll - 1;
    i64 highest = LOWEST, inverted_lowest = LOWEST;
    for (i64 i = first_index(); i < args.count; i += index_stride()) {
        const i64 value = read_as<i64>(static_cast<const u8*>(args.values) + i * args.item_bytes, args.type);
        highest = max(highest, value), inverted_lowest = max(inverted_lowest, ~value);
    }
    highest = max_over_block(highest), inverted_lowest = max_over_block(inverted_lowest);
    if (threadIdx.x == 0) *static_cast<longlong2*>(args.out) = {~inverted_lowest, highest};
}

struct FlagNonFiniteArgs {
    const void* values;
    int* out;
    i64 count;
    int type;
    int item_bytes;
};

// Sets *out to 1 if a value is NaN or infinite.
extern "C" __global__ void flag_non_finite(const __grid_constant__ FlagNonFiniteArgs args) {
    for (i64 i = first_index(); i < args.count; i += index_stride())
        if (!isfinite(read_as<double>(static_cast<const u8*>(args.values) + i * args.item_bytes, args.type)))
            *args.out = 1;
}

struct FillNormalArgs {
    void* out;
    i64 count;
    u64 seed;
    float mean;
    float std;
    int type;
    int item_bytes;
};

// Normal draws, by the Box-Muller transform.
extern "C" __global__ void fill_normal(const __grid_constant__ FillNormalArgs args) {
    for (i64 i = first_index(); i < args.count; i += index_stride()) {
        const uint4 words = philox(u32(i), u32(i >> 32), args.seed);
        const float draw = sqrtf(-2 * logf(uniform(words.x))) * cospif(2 * uniform(words.y));
        write_real(static_cast<u8*>(args.out) + i * args.item_bytes, args.type, args.mean + args.std * draw);
    }
}
