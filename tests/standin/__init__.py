"""A stand-in for a GPU: tensors that claim `cuda:0` and hold their values on the CPU.

PyTorch's layers then choose their CUDA operations. The stand-in refuses what CUDA refuses, and
counts what would cost time there. It has none of CUDA's kernels, its random stream or its memory.
"""
