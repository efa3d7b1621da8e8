// A thread block's share of latent attention, on either path, and the kernel that merges shares.
//
// Grid: (tiles of JOB_ROWS rows, work items), with an item's last rows first. A job goes through its share
// of the sequence's cells in steps of STEP_KEYS.
#pragma once
#include "attention/partials.cuh"
#include "latent/fragments.cuh"
#include "latent/work.cuh"

struct AttendArgs {
    LatentWork work;
    float* partials;  // [decode items][item_rows][RECORD_FLOATS]
    int item_rows;
    float scale;  // of scores, times log₂ e

    INLINE float* record(int item, int row) const {
        return partials + (i64(item) * item_rows + row) * record_floats(LATENT_DIM);
    }
};

constexpr int TILE_BYTES = STEP_KEYS * CELL_DIM * 2;

struct LatentJob {
    const AttendArgs& args;
    DecodeWork item;
    int first_row, rows;  // it has no work unless `rows` is positive
    int length;           // what its last row sees
    int begin = 0, end = 0;

    INLINE explicit LatentJob(const AttendArgs& args) : args(args), item(args.work.item(blockIdx.y)) {
        first_row = (gridDim.x - 1 - blockIdx.x) * JOB_ROWS;
        rows = min(item.count * args.work.heads - first_row, JOB_ROWS);
        length = position(rows - 1) + 1;
        const int steps = ceil_div(length, STEP_KEYS);
        if (rows > 0) begin = steps * item.split / item.splits, end = steps * (item.split + 1) / item.splits;
    }

    // Rows after the job's last stand for that one.
    INLINE int position(int row) const { return item.position + (first_row + min(row, rows - 1)) / args.work.heads; }
    INLINE Half* row(int row) const { return args.work.row(item, first_row + min(row, rows - 1)); }

    // THREADS threads start copying a step's cells to a tile. Those from `length` on come out as zeros.
    template <int THREADS>
    INLINE void fetch(int step, u32 tile) const {
        const int first = step * STEP_KEYS;
        const u8* cells = args.work.block(item, first) + first % BLOCK_TOKENS * SLAB_ROW_BYTES;
#pragma unroll
        for (int round = 0; round < STEP_KEYS * 8 / THREADS; ++round) {
            const int chunk = round * THREADS + threadIdx.x % THREADS, bytes = (first + chunk / 8 < length) * 16;
#pragma unroll
            for (int slab = 0; slab < CELL_DIM / SLAB_WIDTH; ++slab)
                copy_chunk(tile + slab * STEP_KEYS * SLAB_ROW_BYTES + chunk * 16,
                           cells + slab * BLOCK_TOKENS * SLAB_ROW_BYTES + chunk * 16, bytes);
        }
        commit_copies();
    }

    // A warp hands over its 16 rows, from `own_row` on, in the dimensions from `first_dim` on.
    template <int N>
    INLINE void finish(const float (&output)[N], const OnlineSoftmax& softmax, int own_row, int first_dim) const {
        if (item.splits > 1)
            return stage_partials<LATENT_DIM>(output, softmax, args.scale, rows - own_row,
                                              args.record(blockIdx.y, first_row + own_row), first_dim);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int index = own_row + lane_index() / 4 + 8 * half;
            const float inverse = __fdividef(1.0f, sum_over_lanes<4>(softmax.mass[half]));
            store_row(output, half, inverse, row(index) + first_dim, index < rows);
        }
    }
};

// Adds up the shares of split sequences, in order. Grid: (rows, decode items). A thread takes four dimensions.
extern "C" __global__ void __launch_bounds__(LATENT_DIM / 4) merge_latents(const __grid_constant__ AttendArgs args) {
    const DecodeWork item = args.work.item(blockIdx.y);
    const int row = blockIdx.x, first = threadIdx.x * 4;
    const bool idle = item.splits < 2 || item.split || row >= item.count * args.work.heads;
    if (idle && (blockIdx.x || blockIdx.y)) return;
    take_turn();
    if (idle) return;

    Partial<1> sum;
    for (int base = 0; base < item.splits; base += 16) {
        Partial<1> parts[16];  // read together, so that their latencies overlap
#pragma unroll
        for (int i = 0; i < 16; ++i)
            if (base + i < item.splits)
                parts[i] = Partial<1>::read<LATENT_DIM>(args.record(blockIdx.y + base + i, row), first);
        sum.merge(parts);
    }
    const float inverse = __fdividef(1.0f, sum.mass);
    const float4 y = sum.output[0];
    store(args.work.row(item, row) + first, pack({y.x * inverse, y.y * inverse, y.z * inverse, y.w * inverse}));
}
