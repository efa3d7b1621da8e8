"""Text in, text out. A prompt becomes a `Job`, a job runs as an `Answer`, and a `Batch` keeps answers running."""

from tmcy.pipeline.api import Pipeline, pipeline
from tmcy.pipeline.response import Response
from tmcy.pipeline.session import Session

__all__ = ["Pipeline", "Response", "Session", "pipeline"]
