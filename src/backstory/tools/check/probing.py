"""What the checks of encoders and of memories share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backstory.tools.check.findings import Finding, judge, raised

# As a share of the largest output.
_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-7}
_COARSE = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)
_DROPOUTS = (nn.modules.dropout._DropoutNd, nn.RReLU)


class Variant(NamedTuple):
    """A copy of the module under test, and the precision in which it runs."""

    module: Any
    dtype: torch.dtype
    redrawn: bool = False


Probe = Callable[[Variant, Any], str | None]
"""Tries a variant at one size, and returns what is wrong."""


@contextmanager
def running(variant: Variant) -> Iterator[None]:
    """Tensors that the module makes for itself get its precision too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(variant.dtype)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(before)


def variants(make: Callable[[], Any], works: Probe, sizes: list[Any]) -> list[Variant]:
    """The module as built, and with other weights; each in float64 if all of it runs in that.

    A gate or an output layer that starts near zero hides a fault until training has opened it.
    """
    found = []
    for redrawn in (False, True):
        for dtype in (torch.float64, torch.float32):
            variant = Variant(make().double() if dtype == torch.float64 else make(), dtype, redrawn)
            if redrawn:
                redraw(variant.module)
            if first_fault([variant], partial(_works_precisely, works), sizes) is None:
                found.append(variant)
                break
    return found or [Variant(make(), torch.float32)]


class _RefuseRounding(TorchFunctionMode):
    """Finds the `.float()` inside a module, whose rounding float64's tolerance would not allow."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        if torch.is_tensor(result) and result.dtype in _COARSE:
            raise TypeError(result.dtype)
        return result


def _works_precisely(works: Probe, variant: Variant, size: Any) -> str | None:
    with _RefuseRounding() if variant.dtype == torch.float64 else nullcontext():
        return works(variant, size)


def redraw(module: nn.Module) -> None:
    """Give every trained parameter new values of an ordinary size."""
    for parameter in module.parameters():
        if not (parameter.requires_grad and parameter.numel() and parameter.is_floating_point()):
            continue
        if parameter.squeeze().ndim > 1:
            nn.init.normal_(parameter, 0, 0.7 / parameter[0].numel() ** 0.5)
        else:
            # These may be decays, variances or divisors, for which this range is safe.
            nn.init.uniform_(parameter, 0.2, 0.8)


def first_fault(tried: Iterable[Variant], probe: Probe, sizes: list[Any]) -> str | None:
    """What `probe` first finds. An exception counts."""
    for variant in tried:
        for size in sizes:
            try:
                with running(variant):
                    fault = probe(variant, size)
            except Exception as error:
                fault = f"With {size} it fails: {raised(error)}"
            if fault is not None:
                hidden = " Its first weights hide this; trained ones will not."
                return fault + hidden * variant.redrawn
    return None


def differ(got: Tensor, wanted: Tensor, rounding: Tensor | float = 0.0) -> str | None:
    """By how much two outputs differ, if it is more than rounding explains."""
    if not wanted.numel():
        return None
    gap = (got - wanted).abs()
    allowed = _TOLERANCE.get(wanted.dtype, 1e-2) * wanted.abs().max() + rounding
    return None if (gap <= allowed).all() else f"by up to {float(gap.max()):.2g}"


def unusable(y: Tensor, dtype: torch.dtype) -> str | None:
    """Why the layers that follow could not take `y`."""
    if y.dtype != dtype:
        return f"Its output is {y.dtype}; it should be {dtype}."
    return None if y.isfinite().all() else "Its output is NaN or infinite for ordinary inputs."


def unrepeatable(
    variant: Variant, run: Callable[[], Tensor], other: Callable[[], Any]
) -> str | None:
    """Why `run` gives different outputs: at once, after an `other` call, or once it is loaded."""
    module, random, before = variant.module, torch.get_rng_state(), _kept(variant.module)
    first = run()
    draws = not torch.equal(random, torch.get_rng_state())
    gap = differ(run(), first)
    other()
    if gap := gap or differ(run(), first):
        after = _kept(module)
        changed = [f"self.{n}" for n, value in after.items() if not _same(before.get(n), value)]
        if draws or not changed:
            advice = "Remove dropout and other random draws"
            advice += "" if draws else ", and keep nothing between calls"
            return (
                f"The same input gives different outputs ({gap}), so the learner cannot replay "
                f"what the actor saw. {advice}."
            )
        return (
            f"The same input gives different outputs ({gap}): a call changes "
            f"{', '.join(changed[:3])}. One module serves many episodes, so it may keep nothing "
            "on self. Whatever is to be remembered belongs in the memory's state."
        )
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        gap = differ(run(), first)
    finally:
        for part, mode in modes:
            part.training = mode
    return gap and (
        f"Its output changes in eval() mode ({gap}), so a loaded policy would not be the one that "
        "was trained. Do not depend on self.training."
    )


def _kept(module: nn.Module) -> dict[str, Any]:
    """A copy of what the module and its children hold."""
    kept = {}
    for prefix, part in module.named_modules():
        plain = {n: v for n, v in vars(part).items() if n not in ("_modules", "_flat_weights")}
        for name, value in {**plain, **part._buffers}.items():
            kept[f"{prefix}.{name}".lstrip(".")] = _copied(value) if name != "_buffers" else None
    return kept


def _copied(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return [_copied(item) for item in (value.values() if isinstance(value, dict) else value)]
    if torch.is_tensor(value):
        return value.detach().clone()
    return value if isinstance(value, int | float | str | None) else id(value)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if torch.is_tensor(a) or torch.is_tensor(b):
        return torch.is_tensor(a) and torch.is_tensor(b) and torch.equal(a, b)
    return bool(a == b)


def check_gradients(module: nn.Module, run: Callable[[], Tensor]) -> Finding:
    """Two updates' backward passes: the second fails if the first one's graph was kept."""
    try:
        for _ in range(2):
            module.zero_grad()
            with torch.enable_grad():
                if (y := run()).requires_grad:
                    (y * torch.randn_like(y)).sum().backward()
    except Exception as error:
        return Finding("gradients", "FAIL", f"The backward pass fails: {raised(error)}")
    gradients = {name: p.grad for name, p in module.named_parameters() if p.requires_grad}
    broken = [name for name, g in gradients.items() if g is not None and not g.isfinite().all()]
    unused = [name for name, gradient in gradients.items() if gradient is None]
    if unused and not broken:
        names = ", ".join(unused[:4]) + ", ..." * (len(unused) > 4)
        return Finding("gradients", "note", f"No gradient reaches {names}: that will not learn.")
    fault = f"The gradient of {broken[0]} is NaN or infinite." if broken else None
    return judge("gradients", fault, "Finite, and they reach every parameter.")


def with_suspects(findings: list[Finding], module: nn.Module) -> list[Finding]:
    """Adds, to the first failure, the layers that usually cause such failures."""
    advice: dict[str, str] = {}
    for name, part in module.named_modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            text = "is a batch norm, which mixes the steps of a batch: use LayerNorm or GroupNorm"
        elif getattr(part, "bidirectional", False):
            text = "is bidirectional, so it reads the future: set bidirectional=False"
        elif part.training and (
            (isinstance(part, _DROPOUTS) and getattr(part, "p", 1) > 0)
            or (isinstance(rate := getattr(part, "dropout", 0), float) and rate > 0)
        ):
            text = "uses dropout: set it to 0"
        elif getattr(part, "batch_first", False):
            text = "has batch_first=True, and x is [T, S, F]: see that the axes agree"
        else:
            continue
        advice.setdefault(text, f" self.{name} {text}.")
    for index, finding in enumerate(findings):
        if finding.verdict == "FAIL":
            findings[index] = finding._replace(text=finding.text + "".join(advice.values()))
            break
    return findings
