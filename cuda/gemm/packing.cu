// Between checkpoints' quantised weights, those of formats.cuh, and plain ones.
// tmcy/backend/quantized.py defines the sources and how plain weights are rounded.
#include "common/elements.cuh"
#include "common/threads.cuh"
#include "gemm/formats.cuh"

// A matrix of any strides, in bytes, and type.
struct Matrix {
    i64 address, row_stride, column_stride, type;

    INLINE const void* at(i64 row, i64 column) const {
        return reinterpret_cast<const void*>(address + row * row_stride + column * column_stride);
    }

    INLINE float real(int row, int column) const { return read_as<float>(at(row, column), type); }
    INLINE u8 byte(int row, int column) const { return *static_cast<const u8*>(at(row, column)); }
};

struct Nibbles {
    Matrix words;
    i64 axis, places, offset;  // `places` has a hexadecimal digit for each of eight elements, the first lowest

    INLINE int get(int row, int column) const {
        const u32 word = *static_cast<const u32*>(axis ? words.at(row, column / 8) : words.at(row / 8, column));
        return (word + u32(offset)) >> 4 * (places >> 4 * ((axis ? column : row) % 8) & 15) & 15;
    }
};

struct PackInt4Args {
    i64 plain[4];   // a Matrix to be rounded, or else:
    i64 codes[7];   // Nibbles
    i64 zeros[7];   // Nibbles, or address 0 for zeros of 8
    i64 scales[4];  // a Matrix
    const int* order;
    void* out;
    int depth;
    int group;  // of the source
};

struct Int4Group {
    float scale;
    int zero;
};

INLINE Int4Group find_group(const PackInt4Args& args, int row, int column) {
    const auto& plain = reinterpret_cast<const Matrix&>(args.plain);
    const auto& zeros = reinterpret_cast<const Nibbles&>(args.zeros);
    const int index = column / args.group;
    if (column >= args.depth) return {0, 0};
    if (!plain.address)
        return {reinterpret_cast<const Matrix&>(args.scales).real(row, index),
                zeros.words.address ? zeros.get(row, index) : 8};

    float low = 0, high = 0;
    for (int c = index * args.group; c < min((index + 1) * args.group, args.depth); ++c)
        low = fminf(low, plain.real(row, c)), high = fmaxf(high, plain.real(row, c));
    float scale = widen(u16(pack((high - low) / 15, 0)));
    if (scale == 0) scale = 1;
    return {scale, min(__float2int_rn(-low / scale), 15)};
}

INLINE int find_code(const PackInt4Args& args, int row, int column, Int4Group group) {
    const auto& plain = reinterpret_cast<const Matrix&>(args.plain);
    if (column >= args.depth) return group.zero;
    if (plain.address) return min(max(__float2int_rn(plain.real(row, column) / group.scale) + group.zero, 0), 15);
    return reinterpret_cast<const Nibbles&>(args.codes).get(row, args.order ? args.order[column] : column);
}

// Grid: (strips, units). A block writes a record, a word to a thread.
extern "C" __global__ void __launch_bounds__(256) pack_int4(const __grid_constant__ PackInt4Args args) {
    __shared__ Int4Group groups[UNIT / GROUP][STRIP];
    Int4Record& record = static_cast<Int4Record*>(args.out)[record_index(blockIdx.x, blockIdx.y, gridDim.y)];
    const int first_row = blockIdx.x * STRIP, first_column = blockIdx.y * UNIT;
    if (const int row = threadIdx.x % STRIP, index = threadIdx.x / STRIP; index < UNIT / GROUP) {
        const Int4Group group = groups[index][row] = find_group(args, first_row + row, first_column + index * GROUP);
        uint2& both = record.groups[index][row % 8];
        (row < 8 ? both.x : both.y) = pack(group.scale, -float((1 << MANTISSA_BITS) + group.zero));
    }
    __syncthreads();

    const int slab = threadIdx.x / 128, lane = threadIdx.x / 4 % 32, k = threadIdx.x % 4;
    u32 word = 0;
    for (int nibble = 0; nibble < 8; ++nibble) {
        const int reg = nibble % 4, row = lane / 4 + reg % 2 * 8;
        const int column = slab * 64 + k * 16 + reg / 2 * 8 + lane % 4 * 2 + nibble / 4;
        word |= u32(find_code(args, first_row + row, first_column + column, groups[column / GROUP][row])) << 4 * nibble;
    }
    reinterpret_cast<u32*>(record.words)[threadIdx.x] = word;
}

struct PackFp4Args {
    i64 values[4];        // a Matrix of bytes of two codes, or of plain weights to be rounded
    i64 scales[4];        // a Matrix of bytes, with address 0 for plain weights
    i64 tensor_scale[4];  // a Matrix of one number for NVFP4, and otherwise address 0
    void* out;
    int depth;
    int divides;
};

INLINE float find_fp4_scale(const PackFp4Args& args, int row, int column) {
    const auto &values = reinterpret_cast<const Matrix&>(args.values),
               &scales = reinterpret_cast<const Matrix&>(args.scales),
               &tensor_scale = reinterpret_cast<const Matrix&>(args.tensor_scale);
    if (column >= args.depth) return 0;
    if (scales.address) {
        const u8 byte = scales.byte(row, column / GROUP);
        if (!tensor_scale.address) return ldexpf(1.0f, byte - 127);
        const float scale = widen(u16(e4m3_pair(byte, 0)));
        return args.divides ? scale / tensor_scale.real(0, 0) : scale * tensor_scale.real(0, 0);
    }
    float largest = 0;
    for (int c = column; c < column + GROUP; ++c) largest = fmaxf(largest, fabsf(values.real(row, c)));
    const float power_of_two = __uint_as_float(__float_as_uint(largest) & 0x7f800000);
    return fmaxf(GROUP == 32 ? power_of_two / 4 : widen(u16(pack(largest / 6, 0))), 0x1p-24f);
}

// Rounds to nearest, ties to even. Codes are 0.5 apart below 2, 1 apart below 4, and 2 apart from there.
INLINE u32 to_e2m1(float value) {
    const float size = fminf(fabsf(value), 6);
    const int octave = (size >= 2) + (size >= 4);
    return (value < 0) << 3 | (2 * octave + __float2int_rn(ldexpf(size, 1 - octave)));
}

// Grid: (strips, units). A block writes a record, a word to a thread.
extern "C" __global__ void __launch_bounds__(256) pack_fp4(const __grid_constant__ PackFp4Args args) {
    __shared__ float scales[UNIT / GROUP][STRIP];
    const auto& values = reinterpret_cast<const Matrix&>(args.values);
    Fp4Record& record = static_cast<Fp4Record*>(args.out)[record_index(blockIdx.x, blockIdx.y, gridDim.y)];
    const int first_row = blockIdx.x * STRIP, first_column = blockIdx.y * UNIT;
    if (const int row = threadIdx.x % STRIP, index = threadIdx.x / STRIP; index < UNIT / GROUP) {
        const float scale = scales[index][row] = find_fp4_scale(args, first_row + row, first_column + index * GROUP);
        reinterpret_cast<u16*>(&record.scales[index][row % 8])[row / 8] = u16(pack(scale, 0));
    }
    __syncthreads();

    const int slab = threadIdx.x / 128, lane = threadIdx.x / 4 % 32, k = threadIdx.x % 4;
    u32 word = 0;
    for (int nibble = 0; nibble < 8; ++nibble) {
        const int reg = nibble % 4, row = lane / 4 + reg % 2 * 8;
        const int place = slab * 64 + k * 16 + reg / 2 * 8 + lane % 4 * 2 + nibble / 4, column = first_column + place;
        if (column >= args.depth) continue;
        const u32 code = args.scales[0] ? values.byte(first_row + row, column / 2) >> column % 2 * 4 & 15
                                        : to_e2m1(values.real(first_row + row, column) / scales[place / GROUP][row]);
        word |= Fp4Bits(reg).place(code) << nibble / 4 * 16;
    }
    reinterpret_cast<u32*>(record.words)[threadIdx.x] = word;
}

// Rounds to nearest, in software since sm_80 has no instruction for it. |value| is at most 448.
INLINE u8 to_e4m3(float value) {
    const float size = fminf(fabsf(value), 448);
    const int exponent = max(int(__float_as_uint(size) >> 23) - 127, -6);
    return (__float_as_uint(value) >> 31 << 7) | (((exponent + 6) << 3) + __float2int_rn(ldexpf(size, 3 - exponent)));
}

struct PackFp8Args {
    i64 values[4];  // a Matrix of codes, or of plain weights to be rounded
    i64 scales[4];  // a Matrix, with address 0 for plain weights
    Fp8Scales packed_scales;
    void* out;
    int block_rows;  // of the source's scales
    int block_columns;
    int first_row;
    int rows;
    int depth;
};

// Grid: (groups of rows that share a scale, units). A thread owns a column.
extern "C" __global__ void __launch_bounds__(UNIT) pack_fp8(const __grid_constant__ PackFp8Args args) {
    const auto &values = reinterpret_cast<const Matrix&>(args.values),
               &scales = reinterpret_cast<const Matrix&>(args.scales);
    const int shift = args.packed_scales.scale_row_shift, first = blockIdx.x << shift,
              end = min(first + (1 << shift), args.rows);
    const int column = blockIdx.y * UNIT + threadIdx.x;

    float scale;
    if (scales.address) {
        scale = scales.real(first / args.block_rows, blockIdx.y * UNIT / args.block_columns);
    } else {
        float largest = 0;
        for (int row = first; row < end && column < args.depth; ++row)
            largest = fmaxf(largest, fabsf(values.real(row, column)));
        scale = max_over_block(largest) / 448;
        if (scale == 0) scale = 1;
    }
    if (threadIdx.x == 0) *args.packed_scales.at(args.first_row + first, blockIdx.y) = scale;
    for (int row = first; row < end; ++row) {
        u8 code = 0;
        if (column < args.depth)
            code = scales.address ? *static_cast<const u8*>(values.at(row, column))
                                  : to_e4m3(values.real(row, column) / scale);
        static_cast<u8*>(args.out)[i64(args.first_row + row) * gridDim.y * UNIT + fp8_place(column)] = code;
    }
}

struct ExpandArgs {
    const void* codes;
    Fp8Scales scales;
    Half* out;
    int depth;
};

// Plain weights for cuBLASLt. Grid: (strips, pairs of units). A warp turns a slab of a record into rows.
extern "C" __global__ void __launch_bounds__(128) expand_records(const __grid_constant__ ExpandArgs args) {
    __shared__ __align__(16) u32 rows[4][STRIP][32 + 4];
    const int warp = threadIdx.x / 32, lane = lane_index(), slab = blockIdx.y * 4 + warp;
    take_turn();
    if (slab * 64 >= args.depth) return;

    u32 a[4][4];
    expand_record(
        a, static_cast<const Record*>(args.codes)[record_index(blockIdx.x, slab / 2, ceil_div(args.depth, UNIT))],
        slab % 2);
#pragma unroll
    for (int i = 0; i < 16; ++i) rows[warp][lane / 4 + i % 2 * 8][i / 2 * 4 + lane % 4] = a[i / 4][i % 4];
    __syncwarp();
#pragma unroll
    for (int row = lane / 8; row < STRIP; row += 4)
        *reinterpret_cast<uint4*>(args.out + (i64(blockIdx.x) * STRIP + row) * args.depth + slab * 64 + lane % 8 * 8) =
            *reinterpret_cast<uint4*>(&rows[warp][row][lane % 8 * 4]);
}

// Grid: (rows, runs of 128 threads). A thread owns 16 inputs.
extern "C" __global__ void __launch_bounds__(128) expand_fp8_matrix(const __grid_constant__ ExpandArgs args) {
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * 16;
    take_turn();
    if (column >= args.depth) return;

    const uint4 four =
        static_cast<const uint4*>(args.codes)[(i64(blockIdx.x) * ceil_div(args.depth, UNIT) * UNIT + column) / 16];
    const u32 words[4] = {four.x, four.y, four.z, four.w};
    const float scale = *args.scales.at(blockIdx.x, column / UNIT);
#pragma unroll
    for (int second = 0; second < 2; ++second) {
        Packed<8> eight;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Packed<2> pair = {{e4m3_pair(words[i], second)}};
            eight.words[i] = pack(pair[0] * scale, pair[1] * scale);
        }
        store(args.out + i64(blockIdx.x) * args.depth + column + second * 8, eight);
    }
}
