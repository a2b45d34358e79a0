"""Policies and settings, into a checkpoint and out of it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from backstory.data.spaces import space_from_json, space_to_json
from backstory.data.types import Tree
from backstory.errors import InputError
from backstory.policy.devices import choose_device, to_host
from backstory.policy.policy import Policy
from backstory.settings import Settings, from_mapping
from backstory.settings.base import MODEL, SEQUENCES
from backstory.settings.references import is_description
from backstory.settings.values import is_reference
from backstory.training.run_folder import open_checkpoint

MODEL_OBJECTS = ("encoder", "memory", "memory_kwargs")
ENV_OBJECTS = ("env", "env_kwargs")

# What a checkpoint holds was shaped by the groups MODEL and SEQUENCES, and by these,
_ALSO_FIXED = {"algo", "ignore_keys", "replay_steps", "burn_in", "n_step", "start_state", "dueling"}
# but not by these.
_FREE = {"rollout_len", "reset_each_round", "max_held_len", "clip_reward"}


def load(path: str | Path, *, device: str = "cpu", trust: bool = False, **objects: Any) -> Policy:
    """The policy of a run folder's newest checkpoint, or of a checkpoint file.

    A run that was given its own `memory` or `encoder` needs it again, as that keyword. If it
    named one as `module:Class`, `trust=True` allows the import instead.
    """
    if unknown := sorted(set(objects) - {*MODEL_OBJECTS, *ENV_OBJECTS}):
        raise InputError(
            f"load takes {', '.join(MODEL_OBJECTS)}, device and trust, not {unknown[0]}"
        )
    tree, _ = open_checkpoint(path, only=("settings", "policy"))
    settings = saved_settings(tree, {**objects, "device": device}, MODEL_OBJECTS, trust)
    spaces = (
        space_from_json(tree["policy"][f"{name}_space"]) for name in ("observation", "action")
    )
    policy = Policy(settings, *spaces)
    restore_policy(policy, tree["policy"])
    return policy.to(choose_device(settings.device)).eval()


def saved_settings(
    tree: Tree, changes: Mapping[str, Any], needed: tuple[str, ...], trust: bool
) -> Settings:
    """A checkpoint's settings with `changes`, which must supply those `needed` that are code."""
    saved = tree["settings"]
    for name in needed:
        if name in changes:
            continue
        if _holds_description(saved[name]):
            raise InputError(f"the run was given {name} = {saved[name]}; pass {name} again")
        if is_reference(saved[name]) and not trust:
            raise InputError(
                f"the run names {name} = {saved[name]!r}, and importing that would run its code. "
                f"Name it yourself ({name}=... or --{name}), or allow it with trust=True (--trust)."
            )
    if "num_envs" not in changes and hasattr(changes.get("env"), "num_envs"):
        saved = {**saved, "num_envs": changes["env"].num_envs}
    _refuse_changes(saved, changes)
    return from_mapping({**saved, **changes})


def _holds_description(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_description, value.values() if isinstance(value, dict) else value))
    return is_description(value)


def _refuse_changes(saved: Tree, changes: Mapping[str, Any]) -> None:
    before = from_mapping(saved)
    fields = type(before).model_fields
    for name, value in changes.items():
        extra = fields[name].json_schema_extra if name in fields else None
        grouped = isinstance(extra, dict) and extra["group"] in (MODEL, SEQUENCES)
        is_code = _holds_description(saved.get(name)) or is_reference(saved.get(name))
        if name in _FREE or is_code or name not in saved or not (grouped or name in _ALSO_FIXED):
            continue
        try:
            same = from_mapping({**saved, name: value}).to_dict()[name] == saved[name]
        except InputError:
            same = False
        if not same:
            raise InputError(
                f"the run has {name} = {saved[name]!r}, which cannot change to {value!r}: "
                "what the checkpoint holds depends on it"
            )


def policy_tree(policy: Policy) -> Tree:
    """The spaces, weights and statistics."""
    return {
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "weights": {name: to_host(tensor) for name, tensor in policy.state_dict().items()},
    }


def restore_policy(policy: Policy, tree: Tree) -> None:
    """Load what `policy_tree` gave, or name the first thing that does not fit."""
    for name in ("observation_space", "action_space"):
        saved, now = space_from_json(tree[name]), getattr(policy, name)
        if json.dumps(space_to_json(now)) != json.dumps(tree[name]):  # the keys' order counts
            raise InputError(f"the run's {name} is {saved}, but the env's is {now}")
    ours = {name: tuple(tensor.shape) for name, tensor in policy.state_dict().items()}
    theirs = {name: array.shape for name, array in tree["weights"].items()}
    for name in (*theirs, *ours):
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"the model differs from the run's: {name} has shape {theirs.get(name, 'none')} "
                f"in the checkpoint and {ours.get(name, 'none')} in the model"
            )
    policy.load_state_dict({name: torch.tensor(a) for name, a in tree["weights"].items()})
