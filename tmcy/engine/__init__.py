"""Requests on their way in, the engine that steps them, and results on their way out."""
