"""Makes the built-in envs known to Gymnasium, without importing them."""

import gymnasium

TIME_LIMITS: dict[str, int | None] = {
    "StatelessCartPole": 500,
    "StatelessPendulum": 200,
    "RepeatAfterMe": None,
}
"""Each built-in env, with the step at which its episodes are truncated."""


def builtin_name(env: object) -> str | None:
    """The built-in env that `env` names in any of its spellings, if it does."""
    if not isinstance(env, str):
        return None
    name = env.removeprefix("backstory:").removesuffix("-v0")
    return name if name in TIME_LIMITS else None


def register_with_gymnasium() -> None:
    """Register every built-in env, unless the user has an env of that name."""
    taken = {spec.name for spec in gymnasium.registry.values() if spec.namespace is None}
    for name, limit in TIME_LIMITS.items():
        if name not in taken:
            gymnasium.register(f"{name}-v0", entry_point(name), max_episode_steps=limit)


def entry_point(name: str) -> str:
    """Where the single env of a built-in name is defined."""
    return f"backstory.envs.builtin.single:{name}"
