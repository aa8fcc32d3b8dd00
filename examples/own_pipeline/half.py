import torch

from aux_opt import Compressor


class Half(Compressor):
    """Sends each number in bfloat16."""

    def compress(self, v, generator):
        return v.to(torch.bfloat16).to(v.dtype)

    def encoded_bits(self, size, word):
        return 16 * size
