// Tiles in shared memory, and the asynchronous copies that every supported GPU has.
//
// A tile is cut into slabs 64 Halves wide, so a slab's row is 128 bytes: eight chunks of 16. Chunk c
// of row r is stored at c ^ (r % 8). That is the tensor cores' 128-byte swizzle, and it keeps
// ldmatrix free of bank conflicts. Slabs start on multiples of 1,024 bytes.
#pragma once
#include "common/numeric.cuh"

constexpr int SLAB_WIDTH = 64;
constexpr int SLAB_ROW_BYTES = 128;

// The byte offset of a row's chunk, counted across slabs of `slab_rows` rows.
INLINE int tile_offset(int row, int chunk, int slab_rows) {
    return (chunk / 8 * slab_rows + row) * SLAB_ROW_BYTES + ((chunk ^ row) & 7) * 16;
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The block's dynamic shared memory, aligned for slabs. Launchers ask for 1,024 spare bytes.
INLINE u8* tile_memory() {
    extern __shared__ u8 dynamic_shared[];
    return dynamic_shared + (-shared_address(dynamic_shared) & 1023);
}

INLINE void store_shared(u32 address, uint4 chunk) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z),
                 "r"(chunk.w)
                 : "memory");
}

// L2 policies. Data that is read once should not push out data that is read again.
INLINE u64 read_once() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

INLINE u64 read_again() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Starts filling 16 bytes: the first `present` from the source, and the rest with zeros.
INLINE void copy_chunk(u32 target, const void* source, int present) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(present)
                 : "memory");
}

// The same under an L2 policy, which only Hopper is told. `target` must be a `lane_address` plus a constant.
INLINE void copy_chunk(u32 target, const void* source, int present, u64 policy) {
    if constexpr (!HOPPER) return copy_chunk(target, source, present);
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
                 "r"(present), "l"(policy)
                 : "memory");
}

// Hides that an address has a part common to the warp. Given such a part and a policy, ptxas 13.0 encodes a
// cp.async that the GPU refuses as an illegal instruction. The whole warp takes part.
INLINE u32 lane_address(u32 address) { return HOPPER ? __shfl_sync(0xffffffff, address, threadIdx.x % 32) : address; }

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest PENDING groups.
template <int PENDING>
INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void prefetch_line(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }
