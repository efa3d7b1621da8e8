// Hopper's copy engine, and the barriers that it completes on.
#pragma once
#include "common/copy.cuh"

// A CUtensorMap, encoded by the host.
struct alignas(64) TmaDescriptor {
    u8 opaque[128];
};

// A phase ends when its arrivals, and the bytes that they announced, are all in.
struct Barrier {
    u64 state;

    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }

    INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    // Arrives on the same barrier in the cluster's block `rank`.
    INLINE void arrive_in_block(int rank) {
        asm volatile(
            "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
            "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
            "r"(rank)
            : "memory");
    }

    INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // Waits for the end of a phase of this parity. On a new barrier, parity 1 passes at once.
    INLINE void wait(int parity) {
        asm volatile(
            "{ .reg .pred ended;"
            "  retry: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
            "  @!ended bra retry; }" ::"r"(shared_address(this)),
            "r"(parity)
            : "memory");
    }
};

// Follows Barrier::init, before the block synchronises.
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Lets the tensor cores and the copy engine see this thread's writes to shared memory.
INLINE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A place in a ring of buffers. Each buffer has a `full` barrier, on which its reader waits with
// `parity`, and an `empty` one, on which its writer waits with the opposite.
struct RingCursor {
    int stage = 0;
    int parity = 0;

    INLINE void advance(int stages) {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

// Copies contiguous bytes: a multiple of 16, and aligned to 16.
INLINE void copy_bytes(u32 target, const void* source, int bytes, Barrier& full) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
        "l"(source), "r"(bytes), "r"(shared_address(&full))
        : "memory");
}

INLINE void prefetch_map(const TmaDescriptor& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies the box whose corner is at (0, i, j, k); what lies outside the map reads as zero, slowly.
// tmcy/backend/gpu/tma.py sets the box and explains the map's four dimensions.
INLINE void copy_box(u32 target, const TmaDescriptor& map, int i, int j, int k, Barrier& full, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
        "l"(&map), "r"(0), "r"(i), "r"(j), "r"(k), "r"(shared_address(&full)), "l"(policy)
        : "memory");
}

// Brings the same box as far as L2.
INLINE void prefetch_box(const TmaDescriptor& map, int i, int j, int k) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(0), "r"(i),
                 "r"(j), "r"(k)
                 : "memory");
}

// Copies a slab of gates and ups that alternate in groups of eight rows, from that group on. See `paired_map`.
INLINE void copy_paired_box(u32 target, const TmaDescriptor& map, int slab, int group, Barrier& full, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %3, %4}], [%5], %6;" ::"r"(target),
        "l"(&map), "r"(slab * SLAB_ROW_BYTES / 8), "r"(0), "r"(group), "r"(shared_address(&full)), "l"(policy)
        : "memory");
}

// One read from L2 delivers the box at (0, row, 0, slab) to every block of the cluster whose bit is set in `blocks`.
INLINE void broadcast_box(u32 target, const TmaDescriptor& map, int row, int slab, Barrier& full, u16 blocks) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %2, %4}], [%5], %6;" ::"r"(target),
        "l"(&map), "r"(0), "r"(row), "r"(slab), "r"(shared_address(&full)), "h"(blocks)
        : "memory");
}
