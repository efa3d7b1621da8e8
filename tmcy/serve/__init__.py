"""An HTTP server over a pipeline: one `core`, and a package for each protocol, which only translates.

All but `settings` need the `serve` extra.
"""
