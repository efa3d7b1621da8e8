"""Several ranks in step: a leader, its followers, and the ranks of one process."""
