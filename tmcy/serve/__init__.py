"""An OpenAI-compatible HTTP server over a pipeline. All but `settings` need the `serve` extra."""
