"""The host runtime, in Cython: everything a decode step needs without the GIL."""
