"""`export`: converts a policy, verifies the result, and only then writes it."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import torch

from backstory.errors import InputError, RunError, import_extra
from backstory.policy.policy import Policy
from backstory.tools.export.conversion import EXPORTERS, convert
from backstory.tools.export.step import Step
from backstory.tools.export.verification import verify
from backstory.tools.samples import sample_observations
from backstory.training.files import replacing, writing

# Exporters take a size of 1 for a constant, and may take equal sizes for the same one.
_EXAMPLE_BATCH = 13


def export(policy: Policy, path: str | Path) -> None:
    """Write one step of the deterministic policy as an ONNX file, checked in onnxruntime first.

    It maps `obs`, `reward`, `episode_start` and `state_in_*` to `action` and `state_out_*`.
    """
    if not isinstance(policy, Policy):
        raise InputError(f"export takes a policy, as backstory.load gives, not {policy!r:.80}")
    path = Path(path).expanduser()
    # A slip of the hand must not replace a checkpoint.
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} should be a file whose name ends in .onnx")
    for module in ("onnx", "onnxruntime"):
        import_extra(module, "onnx")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        data = _verified(policy)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)


def _verified(policy: Policy) -> bytes:
    failures: list[Exception] = []
    for exporter in EXPORTERS:
        try:
            step = Step(_copy(policy).cpu())
            example = step.blank(_EXAMPLE_BATCH)
            example |= sample_observations(policy, _EXAMPLE_BATCH, np.random.default_rng(0))
            example["episode_start"][:] = True
            data = convert(step, example, exporter)
            verify(data, step, _copy(policy))
        except InputError:
            raise
        except Exception as error:
            failures.append(error)
        else:
            return data
    cause = str(failures[0]).strip().partition("\n")[0][:300] or type(failures[0]).__name__
    raise RunError(
        f"the policy cannot be exported: {cause.removesuffix('.')}. Nothing was written. "
        "`backstory check` finds most faults of a custom memory or encoder."
    ) from ExceptionGroup("what each of torch's exporters ran into", failures)


def _copy(policy: Policy) -> Policy:
    """A copy to probe. It shares the settings, which may hold live envs.

    `deepcopy` keeps what a model holds beside its weights, but refuses a parametrised layer.
    """
    try:
        return deepcopy(policy, {id(policy.settings): policy.settings}).eval()
    except RuntimeError:
        return policy.twin().eval()
