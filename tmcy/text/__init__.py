"""Text on either side of the engine: tokenizer, chat template, streaming decoding, stops and grammars."""
