"""The tiles that kernels keep in shared memory. cuda/common/copy.cuh explains slabs."""

SLAB_WIDTH = 64
SLAB_ROW_BYTES = 128
ALIGNMENT_BYTES = 1024  # spare dynamic shared memory, with which a kernel aligns its tiles
