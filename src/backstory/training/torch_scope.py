"""Keeps a run's use of torch's global state apart from its caller's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from backstory.data.types import Array


class TorchScope:
    """The run's own thread count and random numbers, whatever the caller does between visits."""

    def __init__(self, seed: int, threads: int | None) -> None:
        self._threads = threads
        self._random = torch.Generator().manual_seed(seed).get_state()
        self._inside = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Also undoes a caller's `no_grad` or `inference_mode`."""
        threads, random = torch.get_num_threads(), torch.get_rng_state()
        if self._threads is not None and self._threads != threads:
            torch.set_num_threads(self._threads)
        torch.set_rng_state(self._random)
        self._inside = True
        try:
            with torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            self._inside, self._random = False, torch.get_rng_state()
            torch.set_rng_state(random)
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)

    def random_state(self) -> Array:
        """For a checkpoint, from inside or outside."""
        return (torch.get_rng_state() if self._inside else self._random).numpy()
