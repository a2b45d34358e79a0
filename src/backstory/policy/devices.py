"""Chooses the device, and moves arrays to and from it."""

import torch
from torch import Tensor

from backstory.data.types import Array
from backstory.errors import InputError


def choose_device(name: str) -> torch.device:
    """The device that the setting `device` asks for."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device = {name!r}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices; use cpu or auto"
        )
    # With TF32's ten bits, cuDNN's result for a step would depend on the batch around it.
    torch.backends.cudnn.allow_tf32 = False
    return device


def to_device(array: Array, device: torch.device) -> Tensor:
    """A tensor with these values. On the CPU it shares their memory; to a GPU it does not wait."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Array:
    """A C-contiguous array with these values, which may share their memory."""
    return tensor.contiguous().numpy(force=True)


def take_rows(tensor: Tensor, index: Array) -> Tensor:
    """`tensor[index]`, for an index in host memory."""
    return tensor.index_select(0, to_device(index, tensor.device))
