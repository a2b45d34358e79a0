"""Adam's update of one flat parameter."""

from typing import Any

import numpy as np

from backstory.kernels.jit import kernel

# A moment that decays towards zero would become subnormal, which many processors handle slowly.
_TINY = np.float32(1e-30)


@kernel
def sum_of_squares(values: Any) -> float:
    """In float64, as four independent sums so that the additions overlap."""
    a = b = c = d = 0.0
    whole = len(values) // 4
    for i in range(whole):
        a += np.float64(values[4 * i]) ** 2
        b += np.float64(values[4 * i + 1]) ** 2
        c += np.float64(values[4 * i + 2]) ** 2
        d += np.float64(values[4 * i + 3]) ** 2
    for i in range(4 * whole, len(values)):
        a += np.float64(values[i]) ** 2
    return a + b + c + d


@kernel
def adam_update(weight: Any, gradient: Any, mean: Any, square: Any, numbers: Any) -> None:
    """`numbers` is float32: the gradient's scale, 1 - beta1, 1 - beta2, the step size, the
    bias correction of the square's root, and epsilon."""
    scale, rate1, rate2 = numbers[0], numbers[1], numbers[2]
    step, correction, epsilon = numbers[3], numbers[4], numbers[5]
    for i in range(len(weight)):
        g = gradient[i] * scale
        m = mean[i] + rate1 * (g - mean[i])
        v = square[i] + rate2 * (g * g - square[i])
        mean[i] = m if abs(m) > _TINY else np.float32(0)
        square[i] = v if v > _TINY else np.float32(0)
        weight[i] -= step * m / (np.sqrt(v) * correction + epsilon)
