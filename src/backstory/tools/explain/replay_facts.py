"""The parts of an explanation that are particular to DQN, R2D2 and ACER."""

from backstory.data.types import Array, Tree
from backstory.settings import ACER, DQN
from backstory.tools.explain.model import Model, listed
from backstory.tools.explain.replays import Minibatch, ReplayPlan

_FIRST_WINDOWS, _LAST_WINDOWS = 3, 2


def describe(plan: ReplayPlan, model: Model) -> Tree:
    """The replay's use, the run's first minibatches, and an episode's first and last windows."""
    settings, clock = plan.settings, plan.clock
    windows, trained = plan.episode_windows
    each_round = settings.updates_per_round * settings.batch_sequences * trained / windows
    count = plan.rule.count(clock.longest, True)
    shown = {*range(min(count, _FIRST_WINDOWS)), *range(max(0, count - _LAST_WINDOWS), count)}
    names = ("first_step", "burn_in", "trained", "look_ahead")
    draw, exact = plan.first_draw
    # For Box actions, ACER's on-policy update draws from the same random numbers first.
    sampled = isinstance(settings, ACER) and model.policy and model.policy.actions.box_size
    return {
        "replay": {
            "first_update_steps": plan.first_round * clock.round_steps,
            "window_steps": list(plan.trained_lens),
            "uses_per_step": each_round / clock.round_steps + isinstance(settings, ACER),
            "kept_rounds": settings.replay_steps // clock.round_steps,
            "longest_episode": clock.longest,
            "windows_per_episode": count,
        },
        "minibatches": [] if draw is None else [listed(draw.sequences)],
        "minibatches_are_exact": exact and not sampled,
        "windows": [
            {"number": i + 1, **dict(zip(names, plan.window(clock.longest, i), strict=True))}
            for i in sorted(shown)
        ],
    }


def calls(plan: ReplayPlan, model: Model) -> list[Tree]:
    """Each kind of pass through the model, with its shapes when it is first made."""
    settings, new, (draw, _) = plan.settings, plan.first_new, plan.first_draw
    why = "one step of each env: the next one needs this action"
    found = [model.step("act", settings.num_envs, why)]
    rows = new.lengths if settings.memory != "none" else new.sequences[:, 3]
    # The gap is measured only if some window begins in the newest round.
    held = (plan.clock.rounds_to_end(0) - 1) * settings.rollout_len * plan.whole_episodes
    if new.sequences[:, 2].max() >= held:
        why = "once an iteration: new steps, for actor_learner_gap"
        found.append(model.unroll("gap", rows, why))
    if isinstance(settings, ACER):
        found += _update(plan, model, new, "on-policy", "the round's steps")
    if draw is not None:
        found += _update(plan, model, draw, "update", "trained steps")
    return found


def _update(plan: ReplayPlan, model: Model, batch: Minibatch, name: str, what: str) -> list[Tree]:
    """The passes of one update. They mirror `Playback`, and a test holds them to it."""
    settings = plan.settings
    trained, burn_in = batch.sequences[:, 3], batch.sequences[:, 4]
    other = "target" if isinstance(settings, DQN) else "average"
    if isinstance(settings, ACER) and settings.trust_region is None:
        other = ""
    if settings.memory == "none":
        return _without_memory(plan, model, name, trained, batch.lengths, other)
    both, times = (f"; the {other} network too", 2) if other else ("", 1)
    found = []
    if burn_in.any():
        why = f"no gradient, no padding{both}"
        found.append(model.unroll("burn-in", burn_in[burn_in > 0], why, times, final=True))
    why = f"{what} and look-ahead{both}"
    return [*found, model.unroll(name, batch.lengths, why, times)]


def _without_memory(
    plan: ReplayPlan, model: Model, name: str, trained: Array, lengths: Array, other: str
) -> list[Tree]:
    """Rows do not depend on each other, so only those that a loss reads are run."""
    if isinstance(plan.settings, DQN):
        times = 1 + plan.settings.double_q
        both = "; the online one picks the action" * plan.settings.double_q
        why = f"the target network, n_step rows later{both}"
        return [
            model.unroll(name, trained, "trained steps, with gradient"),
            model.unroll("target", trained, why, times),
        ]
    found = [model.unroll(name, lengths, "trained steps and the row after each window")]
    return found + [
        model.unroll(other, trained, "the average network, for the trust region")
    ] * bool(other)
