"""Reads a file of prompts. Its format gives records, and each record becomes an `Item`."""

from tmcy.cli.prompt_files.formats import FORMATS, is_stream, read_items
from tmcy.cli.prompt_files.items import Item

__all__ = ["FORMATS", "Item", "is_stream", "read_items"]
