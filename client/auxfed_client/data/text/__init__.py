"""Text for language models: tokenizers, a cache of tokens on disk, and the blocks cut from it."""
