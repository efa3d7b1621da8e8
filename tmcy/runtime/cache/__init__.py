"""Who holds which block of the cache, and which prefix each block belongs to."""
