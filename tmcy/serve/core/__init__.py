"""What every protocol shares: keys, limits, reading a body, the queue, streaming, metrics and the log."""
