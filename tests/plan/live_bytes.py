"""The peak of live tensor bytes, measured by watching every operator's results until they are freed."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Ledger:
    def __init__(self):
        self.sizes, self.live, self.peak = {}, 0, 0

    def note(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            key = storage._cdata
            if key not in self.sizes:
                weakref.finalize(storage, self._forget, key)
            self.live += storage.nbytes() - self.sizes.get(key, 0)
            self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _forget(self, key):
        self.live -= self.sizes.pop(key)


class LiveBytes(TorchDispatchMode):
    """Of the CPU's tensors."""

    def __init__(self):
        super().__init__()
        self.ledger = Ledger()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        leaves = (result,) if isinstance(result, torch.Tensor) else tree_leaves(result)
        tensors = (getattr(leaf, "_local_tensor", leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))
        self.ledger.note(tensor for tensor in tensors if tensor.device.type == "cpu")
        return result
