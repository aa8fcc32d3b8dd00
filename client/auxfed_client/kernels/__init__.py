"""Compiles a recorded pass into machine code for a CPU, through LLVM.

lowering/        each PyTorch operation, as formulas over strided arrays
script.py        the statements that compute them, and the arrays' layouts
nests.py         a statement as a loop nest, and the order and tiles of its loops
codegen.py       a nest as LLVM's vector code
library.py       compiling, caching and calling that code
masks.py         dropout's masks, from PyTorch's stream of random numbers
translation.py   a whole pass, with PyTorch taking the operations that have no lowering
"""
