"""Measures throughput and latency: a workload's requests go to a client under a load, and come back as traces."""
