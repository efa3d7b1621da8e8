"""The callers' side: checking requests, queueing them, and handing back their outputs."""
