"""RLlib's keys for batches, replay, losses and the optimiser."""

import math
from typing import Any

from backstory.settings.rllib.ledger import Ledger
from backstory.settings.rllib.run import env_count, round_steps
from backstory.settings.values import Count, Fraction, NonNegative, Positive, Size, Switch

_LR = {"PPO": 5e-5, "A2C": 1e-4, "A3C": 1e-4, "DQN": 5e-4, "R2D2": 1e-4}
_FRAGMENT = {"PPO": 200, "A2C": 20, "A3C": 10, "DQN": 4, "R2D2": 4}
_FILTERS = {"NoFilter": False, "MeanStdFilter": True, "ConcurrentMeanStdFilter": True}
_EPSILON = "exploration_config."


def translate(ledger: Ledger, trainer: str) -> None:
    """Everything that decides what is learned from, and how."""
    whole = "complete_episodes" if trainer == "R2D2" else "truncate_episodes"
    ledger.copy("batch_mode", "batch_mode", whole)
    if ledger.algo in ("ppo", "a2c"):
        _batches(ledger, trainer)
        _actor_critic(ledger, trainer)
    else:
        _replay(ledger, trainer)
        _priorities(ledger, trainer)
        _q_learning(ledger, trainer)
        _exploration(ledger)
    _scaling(ledger)
    _optimiser(ledger, trainer)


def _batches(ledger: Ledger, trainer: str) -> None:
    if trainer == "A3C":
        ledger.ignore("A3C learns from each round as it comes", "train_batch_size")
    else:
        ledger.copy("train_batch_size", "batch_steps", 4000 if trainer == "PPO" else 200)
    usual, batch = _FRAGMENT[trainer], ledger.effective("batch_steps")
    fitting = usual if batch is None else _fitting(-(-batch // env_count(ledger)), usual)
    ledger.copy("rollout_fragment_length", "rollout_len", fitting)
    if ledger.effective("memory") == "none":
        ledger.ignore("without a memory, steps are shuffled one by one", "model.max_seq_len")
        ledger.put([], seq_len=1)
    else:
        ledger.copy("model.max_seq_len", "seq_len", 20)


def _fitting(steps: int, most: int) -> int:
    """A round's length, at most `most`, of which a whole number makes `steps` or barely more."""
    exact = (size for size in range(most, most // 4, -1) if steps % size == 0)
    return next(exact, -(-steps // -(-steps // most)))


def _actor_critic(ledger: Ledger, trainer: str) -> None:
    if ledger.read("use_gae", Switch, True):
        ledger.ignore("GAE is always used", "use_gae")
        ledger.copy("lambda", "gae_lambda", 1.0)
    else:
        ledger.put(["use_gae", "lambda"], "plain returns", gae_lambda=1.0)
    if isinstance(ledger.open.get("entropy_coeff"), list):
        ledger.refuse("entropy_coeff", "entropy_coef has no schedule; give one number")
    else:
        ledger.copy("entropy_coeff", "entropy_coef", 0.0 if trainer == "PPO" else 0.01)
    if trainer != "PPO":
        weight = ledger.read("vf_loss_coeff", NonNegative, 0.5)
        ledger.put(["vf_loss_coeff"], "RLlib's A2C halves the squared error", value_coef=weight / 2)
        ledger.put([], normalize_advantages=False)
        ledger.note("RLlib's A2C sums its loss over the batch. Ours takes the mean.")
        return
    ledger.copy("vf_loss_coeff", "value_coef", 1.0)
    ledger.copy("sgd_minibatch_size", "minibatch_steps", 128)
    ledger.copy("num_sgd_iter", "epochs", 30)
    ledger.copy("shuffle_sequences", "shuffle_sequences")
    ledger.copy("clip_param", "clip_ratio", 0.3)
    if ledger.open.get("vf_clip_param") in (math.inf, "inf"):
        ledger.put(["vf_clip_param"], clip_value=None)
    else:
        ledger.copy("vf_clip_param", "clip_value", 10.0, "bounds the value's change, not its loss")
    if not ledger.has("kl_coeff"):
        ledger.note("RLlib's PPO adds a KL penalty by default. Ours only clips; see --max-kl.")


def _replay(ledger: Ledger, trainer: str) -> None:
    ledger.copy("rollout_fragment_length", "rollout_len", _FRAGMENT[trainer])
    ledger.copy("buffer_size", "replay_steps", 100_000 if trainer == "R2D2" else 50_000)
    ledger.copy("learning_starts", "warmup_steps", min(1000, ledger.effective("replay_steps")))
    remembers = ledger.effective("memory") != "none"
    if remembers and ledger.read("replay_sequence_length", Count, 1) <= 1:
        ledger.copy("model.max_seq_len", "seq_len", 20)
        ledger.ignore("with a memory, max_seq_len sets the length", "replay_sequence_length")
    else:
        ledger.copy("replay_sequence_length", "seq_len", 1)
        ledger.ignore("replay_sequence_length sets the length", "model.max_seq_len")
    seq_len = ledger.effective("seq_len")
    if remembers and seq_len != "episode":
        ledger.copy("burn_in", "burn_in", 0)
        zeros = ledger.read("zero_init_states", Switch, True)
        ledger.put(["zero_init_states"], start_state="initial" if zeros else "stored")
    ledger.ignore("no state is carried into a window", "burn_in", "zero_init_states")

    window = (20 if seq_len == "episode" else seq_len) + ledger.effective("burn_in", 0)
    steps = ledger.read("train_batch_size", Size, 64 * 20 if trainer == "R2D2" else 32)
    note = f"RLlib counts steps, {window} to a window" * (window > 1)
    ledger.put(["train_batch_size"], note, batch_sequences=max(1, steps // window))
    if ledger.has("training_intensity"):
        wanted = ledger.read("training_intensity", Positive) * round_steps(ledger) / steps
        updates = max(1, round(wanted))
        note = f"rounded from {wanted:.3g}" * (not math.isclose(updates, wanted))
        ledger.put(["training_intensity"], note, updates_per_round=updates)
    else:
        ledger.put([], updates_per_round=1)
    if ledger.effective("batch_mode") == "complete_episodes":
        ledger.note(
            "With complete_episodes, RLlib updates only after whole episodes. Here updates follow "
            f"every round of {round_steps(ledger):,} steps; a larger --rollout-len makes fewer."
        )


def _priorities(ledger: Ledger, trainer: str) -> None:
    kind, alpha, beta = (
        "replay_buffer_config.type",
        "prioritized_replay_alpha",
        "prioritized_replay_beta",
    )
    name = ledger.read(
        kind, str, "ReplayBuffer" if trainer == "R2D2" else "PrioritizedReplayBuffer"
    )
    if (
        name.replace("MultiAgent", "").replace("Prioritized", "").replace("Episode", "")
        != "ReplayBuffer"
    ):
        ledger.refuse(kind, "the replay is a ring that is drawn from uniformly or by priority")
    keys = [key for key in ("prioritized_replay", kind) if key in ledger.open]
    if ledger.read("prioritized_replay", Switch, "Prioritized" in name):
        ledger.put([*keys, alpha], priority_exponent=ledger.read(alpha, NonNegative, 0.6))
    else:
        ledger.put(keys, priority_exponent=0.0)
    if ledger.effective("priority_exponent"):
        ledger.copy(beta, "importance_exponent", 0.4)
    ledger.ignore("draws are uniform", alpha, beta)


def _q_learning(ledger: Ledger, trainer: str) -> None:
    recurrent = trainer == "R2D2"
    period = ledger.read("target_network_update_freq", Count, 2500 if recurrent else 500)
    ledger.put(["target_network_update_freq"], target_update_steps=max(1, period))
    ledger.copy("tau", "target_update_rate", 1.0)
    ledger.copy("n_step", "n_step", 1)
    ledger.copy("double_q", "double_q", True)
    ledger.copy("dueling", "dueling", True)
    ledger.copy("use_h_function", "rescale_values", recurrent)
    if not recurrent:
        ledger.note("RLlib's loss on the TD error is Huber's by default. Ours is the square.")


def _exploration(ledger: Ledger) -> None:
    keys = [_EPSILON + name for name in ("initial_epsilon", "final_epsilon", "epsilon_timesteps")]
    start, end = ledger.read(keys[0], Fraction, 1.0), ledger.read(keys[1], Fraction, 0.02)
    steps = ledger.read(keys[2], Size, 10_000)
    if ledger.has("exploration_fraction") or ledger.has("schedule_max_timesteps"):
        share = ledger.read("exploration_fraction", Fraction, 0.1)
        steps = max(1, round(share * ledger.read("schedule_max_timesteps", Size, 100_000)))
    keys += ["exploration_fraction", "schedule_max_timesteps"]
    if ledger.has("epsilon") and (line := _line(ledger, "epsilon", Fraction)):
        start, end, steps = line
        keys.append("epsilon")
    ledger.put([*keys[:2], "epsilon"], epsilon_start=start, epsilon_end=end)
    if ledger.effective("epsilon_start") != ledger.effective("epsilon_end") and steps:
        ledger.put(keys[2:], epsilon_decay_steps=steps)
    ledger.ignore("epsilon is constant", *keys)
    ledger.put([], epsilon_spread=0.0)


def _line(ledger: Ledger, key: str, kind: Any) -> tuple[float, float, int] | None:
    """A number, or a schedule of [step, value] pairs that is one straight line from step 0."""
    if not isinstance(ledger.open[key], list):
        value = ledger.read(key, kind)
        return value, value, 0
    points = ledger.read(key, list[tuple[Count, kind]])
    while len(points) > 1 and points[-1][1] == points[-2][1]:
        points.pop()
    if len(points) in (1, 2) and points[0][0] == 0 and (len(points) == 1 or points[1][0]):
        return points[0][1], points[-1][1], points[-1][0]
    ledger.refuse(key, "a schedule here is one straight line: [[0, first], [steps, last]]")
    return None


def _scaling(ledger: Ledger) -> None:
    name = ledger.read("observation_filter", str, "NoFilter")
    if name in _FILTERS:
        ledger.put(["observation_filter"], normalize_obs=_FILTERS[name])
    else:
        ledger.refuse("observation_filter", "use NoFilter or MeanStdFilter")
    ledger.put([], normalize_reward=False)
    clip = ledger.open.get("clip_rewards")
    if clip is True:
        note = "RLlib takes the sign, which differs for rewards between -1 and 1"
        ledger.put(["clip_rewards"], note, clip_reward=1.0)
    elif clip is False:
        ledger.put(["clip_rewards"], clip_reward=None)
    else:
        ledger.copy("clip_rewards", "clip_reward")


def _optimiser(ledger: Ledger, trainer: str) -> None:
    ledger.copy("gamma", "gamma", 0.997 if trainer == "R2D2" else 0.99)
    ledger.copy("grad_clip", "max_grad_norm", None if trainer == "PPO" else 40.0)
    ledger.copy("adam_epsilon", "adam_epsilon", 1e-3 if trainer == "R2D2" else 1e-8)
    key = "lr_schedule" if ledger.has("lr_schedule") else "lr"
    line = _line(ledger, key, NonNegative) if ledger.has(key) else (_LR[trainer], 0.0, 0)
    if key == "lr_schedule":
        ledger.ignore("lr_schedule takes its place", "lr")
    if line is not None and line[2] and ledger.effective("lr_schedule") != "constant":
        ledger.put([key], lr=line[0], lr_schedule="linear", lr_end=line[1], lr_decay_steps=line[2])
    elif line is not None:
        ledger.put([key], lr=line[0])
