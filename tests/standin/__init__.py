"""A stand-in for a GPU: the real training step on CUDA tensors that have shapes and no values.

It needs no driver. It shows crashes, launches, waits and graphs, and Triton really compiles. It cannot show values,
races between streams or NCCL, and knows only those limits of a kernel that torch's meta functions or limits.py state.
"""
