"""Run PyTorch modules with `torch.compile(module, backend="opdock")`, and call operators from torch."""

import importlib.util as _util

if _util.find_spec("torch") is None:
    raise ModuleNotFoundError("opdock.torch needs PyTorch; install opdock with its torch extra", name="torch")

from opdock.torch.custom_ops import custom_op
from opdock.torch.devices import device

__all__ = ["custom_op", "device"]
