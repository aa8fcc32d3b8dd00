"""Which of the GPUs that a driver lists this build of torch can use.

`execution.device: auto` takes the GPUs that this build of torch can use, with a worker on each. An
old driver or card, or a Ray `GPU` that is Apple's or Intel's, gets a warning with the reason, and
the run goes on without it. Workers that share GPUs spread over all of them at the start. A single
worker runs in your process, on the GPU that `torch.cuda.set_device` chose. The preflight runs on a
worker's GPU before anything is written, and on Ray it takes a worker of its own for some seconds.

**A local step.** The `batched` engine takes a step for a whole chunk of clients in a number of
operations that doesn't grow with the clients, and never waits for the GPU. That covers
convolutions, BatchNorm, GroupNorm, attention, embeddings, LSTMs and GRUs, dropout, random crops and
flips, every built-in local optimizer, example-level privacy, and any other operation that
`torch.vmap` has a rule for.

- Random operations other than dropout, other augmentations, compressors, and a hook's `outputs` and
  `train_client` go client by client.
- Batches of different sizes take a pass for each size, unless they can be padded.
- A model that asks whether its batch has padding, as Hugging Face's do, waits for the answer once
  in each step.
- Attention forms its whole matrix of scores, and recurrent layers take a call for each time step.
- Dropout's masks have PyTorch's distribution, but other bits than on the `loop` engine or on a CPU.
  Example-level noise has other bits than on a CPU too.
- Adaptive pooling, as in VGG and AlexNet, has no deterministic backward pass, and needs
  `execution.deterministic: false`.
- torch sends some products to Triton, which needs gcc or else `TORCH_DISABLE_NATIVE_JIT=1`.

**Memory.** A worker's share is `execution.gpus_per_worker` of its GPU's memory. A split of the data
stays on the GPU if it takes at most a quarter of that share, and chunks are sized to take another
quarter. The default `execution.chunk_size`, and with it the last bits of the weights, therefore
follow the card and the share. A run keeps its chunk size when it is resumed.
"""

import warnings
from typing import NamedTuple

import torch


class Gpus(NamedTuple):
    usable: list[int]
    problem: str = ""
    """Why any others aren't."""


def survey() -> Gpus:
    """Asks the driver, and takes no memory on any GPU.

    `device_count` alone counts the cards of a driver that is too old, and cards that are.
    """
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if not (count := torch.cuda.device_count()):
            return Gpus([])
        try:
            if not torch.cuda.is_available():
                reason = str(said[-1].message) if said else "torch can't start CUDA"
                return Gpus([], reason.partition("\n")[0])
            cards = [torch.cuda.get_device_capability(index) for index in range(count)]
            built = [] if torch.version.hip else torch.cuda.get_arch_list()
        except (RuntimeError, AssertionError) as error:
            return Gpus([], str(error).partition("\n")[0])
    usable = [i for i, card in enumerate(cards) if not built or any(_runs(a, card) for a in built)]
    for index in sorted(set(range(count)) - set(usable)):
        card = "sm_{}{}".format(*cards[index])
        return Gpus(usable, f"GPU {index} is {card}, and torch was built for {' '.join(built)}")
    return Gpus(usable)


def _runs(architecture: str, card: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its major version, and PTX on any later card."""
    kind, _, number = architecture.partition("_")
    version = divmod(int(number.rstrip("af")), 10)
    return version <= card and (kind == "compute" or version[0] == card[0])
