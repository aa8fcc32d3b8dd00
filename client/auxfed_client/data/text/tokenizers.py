"""Tokenizers: each byte of UTF-8 as a token, or one of Hugging Face's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from auxfed_client.data.examples import digest
from auxfed_common.errors import InputError, reading
from auxfed_common.imports import optional

BYTES = "bytes"


class Tokenizer(ABC):
    """Turns text into numbers below `size`."""

    size: int
    end: int | None
    """The token that follows each document."""
    fingerprint: str

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        """Returns each text's tokens, without any special ones around them."""

    @abstractmethod
    def pretrained(self) -> Any:
        """Returns it as an object of Hugging Face's, which can be saved beside a model."""


class Bytes(Tokenizer):
    """The 256 bytes, and one more token for the end of a document."""

    size, end, fingerprint = 257, 256, BYTES

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def pretrained(self) -> Any:
        transformers = optional("transformers", "a tokenizer in Hugging Face's format", "language")
        from tokenizers import Tokenizer, decoders, models

        # With no characters in its vocabulary, each falls back on its bytes.
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        bytewise = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        bytewise.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=bytewise,
            eos_token="<|endoftext|>",
            model_input_names=["input_ids", "attention_mask"],
            split_special_tokens=True,
        )


class Pretrained(Tokenizer):
    """A tokenizer from Hugging Face's hub, or from a folder."""

    def __init__(self, name: str) -> None:
        self._tokenizer = tokenizer = from_pretrained(name)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"data.args.tokenizer: {name} needs a tokenizer.json to pack text")
        self.size = max(tokenizer.get_vocab().values()) + 1
        self.end = tokenizer.sep_token_id if tokenizer.eos_token is None else tokenizer.eos_token_id
        self.fingerprint = digest(tokenizer.backend_tokenizer.to_str(), self.end)

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        found = self._tokenizer(
            [*texts], add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return [np.array(tokens, np.int64) for tokens in found["input_ids"]]

    def pretrained(self) -> Any:
        return self._tokenizer


def load(name: str) -> Tokenizer:
    """Returns the tokenizer that `data.args.tokenizer` names."""
    return Bytes() if name == BYTES else Pretrained(name)


def from_pretrained(name: str) -> Any:
    """Returns that tokenizer as an object of Hugging Face's."""
    if name == BYTES:
        return Bytes().pretrained()
    transformers = optional("transformers", "data.args.tokenizer", "language")
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"data.args.tokenizer: there is no folder {name}")
    with reading(f"data.args.tokenizer: {name}"):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
