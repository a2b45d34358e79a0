"""The steps a second that a workload's matrix products alone would allow, at torch's best rate."""

import time

import torch
from common import answer, workload


def best_rate(device):
    """Floating-point operations a second in large products: torch's BLAS or oneDNN, the faster."""
    a = torch.randn(1024, 1024, device=device)
    products = [lambda: a @ a]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        packed = a.to_mkldnn()
        products.append(lambda: torch._C._nn.mkldnn_linear(packed, packed))
    seconds = []
    for product in products * 12:
        start = time.perf_counter()
        product()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 2 * 1024**3 / min(seconds)


def main(w):
    width = w["width"]
    forward = 2 * (2 * width + 8 * width**2 + 3 * width)
    # Acting is one forward pass; each epoch is one more, and a backward pass of twice the cost.
    answer(lambda: best_rate(w["device"]) / (forward * (1 + 3 * w["epochs"])))


if __name__ == "__main__":
    main(workload())
