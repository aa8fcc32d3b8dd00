"""Loads `model.weights` into a model."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from auxfed.preparation.pretrained import is_pretrained, load_adapter, load_pretrained
from auxfed_client.data.examples import digest_each
from auxfed_client.model.language import is_adapter, pretrained_part
from auxfed_common.errors import InputError, reading

LEFT_OUT = "frozen"
"""In the metadata of a file that leaves out the frozen weights: their fingerprint."""
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, as torch.save writes",
    b"\x80": "a pickle",
    b"version h": "a Git LFS pointer, and not the file that it stands for",
}


def load_weights(module: nn.Module, path: Path) -> None:
    """Loads a safetensors file, or a folder that `save_pretrained` wrote."""
    if is_adapter(path):
        load_adapter(module, path)
    elif is_pretrained(path) and pretrained_part(module) is not None:
        load_pretrained(module, path)
    else:
        _load_file(module, path / "model.safetensors" if is_pretrained(path) else path)


def _load_file(module: nn.Module, path: Path) -> None:
    _check_is_safetensors(path)
    with reading(f"model.weights: {path}"):
        missing, unexpected = module.load_state_dict(saved := load_file(path), strict=False)
        with safe_open(path, "pt") as file:
            left_out = (file.metadata() or {}).get(LEFT_OUT)
    state = module.state_dict(keep_vars=True)
    loaded = {id(state[name]) for name in saved if name in state}  # tied weights are saved once
    missing = [name for name in missing if id(state[name]) not in loaded]
    missing = [name for name in missing if not left_out or state[name].requires_grad]
    if missing or unexpected:
        raise InputError(
            f"model.weights: {path} lacks {missing[:3] or 'nothing'}, "
            f"and the model has no place for {unexpected[:3] or 'nothing'}"
        )
    bases = (t for name, t in module.named_buffers() if name.endswith(".base_layer.weight"))
    frozen = (
        t for t in (*module.parameters(), *bases) if not t.requires_grad and id(t) not in loaded
    )
    if left_out and left_out != frozen_fingerprint(frozen):
        raise InputError(
            f"model.weights: {path} has only the trainable weights, and they were trained beside "
            "other frozen weights than this model has. Build the model with those: from the same "
            "file, in the same type and, if they are random, with the same seed"
        )


def _check_is_safetensors(path: Path) -> None:
    if path.is_dir():
        inside = sorted(path.glob("*.safetensors"), key=lambda file: (file.stem == "model", file))
        example = f", such as {inside[-1]}" if inside else ""
        raise InputError(
            f"model.weights: {path} is a folder, and not from save_pretrained. Name a .safetensors "
            f"file{example}"
        )
    with reading(f"model.weights: {path}"), path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{":  # the header's length, and then the header
        kinds = (kind for first, kind in _OTHER_FILES.items() if start.startswith(first))
        kind = next(kinds, "another kind of file" if start else "empty")
        raise InputError(
            f"model.weights: {path} isn't a safetensors file: it is {kind}. Save the weights with "
            "safetensors.torch.save_model(model, path), or load them in the model's own function"
        )


def frozen_fingerprint(frozen: Iterable[Tensor]) -> str:
    """Returns a fingerprint that doesn't depend on the weights' order or on a run's type."""
    return digest_each(sorted(digest_each([tensor.to_dense().float()]) for tensor in frozen))
