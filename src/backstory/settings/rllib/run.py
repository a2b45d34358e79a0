"""RLlib's keys for the algorithm, the envs, reports and stopping."""

import re

from backstory.errors import InputError
from backstory.settings.rllib import spellings
from backstory.settings.rllib.ledger import Ledger
from backstory.settings.values import Count, Keywords, NonNegative, Size, Switch

_TRAINERS = {"PPO": "ppo", "A2C": "a2c", "A3C": "a2c", "DQN": "dqn", "R2D2": "r2d2"}
_EXAMPLE_ENVS = {
    "StatelessCartPole": "StatelessCartPole",
    "StatelessPendulum": "StatelessPendulum",
    "RepeatAfterMeEnv": "RepeatAfterMe",
}


def choose_algorithm(ledger: Ledger) -> str:
    """Set `algo`, and return the RLlib trainer whose meanings and defaults apply."""
    trainer: str = ledger.read("run", str, "").strip().upper()
    chosen = str(ledger.flags.get("algo", "")).strip().upper()
    if chosen and _TRAINERS.get(trainer) != chosen.lower():
        if chosen.lower() not in _TRAINERS.values():
            raise InputError(f"an RLlib config cannot be read for --algo {chosen[:80].lower()}")
        trainer = chosen
    elif not trainer:
        owners = {"R2D2": spellings.R2D2, "DQN": spellings.DQN}
        trainer = next((name for name in owners if any(map(ledger.has, owners[name]))), "PPO")
        ledger.note(f"There is no `run`, so the keys are read as {trainer}'s. --algo changes that.")
    elif trainer not in _TRAINERS:
        ledger.refuse("run", f"only {', '.join(_TRAINERS)} are translated; --algo picks one")
        ledger.raise_refusals()
    ledger.algo = _TRAINERS[trainer]
    note = "one synchronous update a round, from all workers" * (trainer == "A3C")
    ledger.put(["run"], note, algo=ledger.algo)
    return trainer


def translate_envs(ledger: Ledger, trainer: str) -> None:
    """Which env, how many, and where."""
    _env(ledger)
    each = ledger.read("num_envs_per_worker", Size, 1)
    ledger.copy("num_workers", "num_workers")
    unsaid = not ledger.has("num_workers") and "num_workers" not in ledger.flags
    if unsaid and trainer != "DQN" and "num_envs" not in ledger.flags:
        # The same number of envs keeps the batch's shape, and needs no Ray.
        ledger.put(["num_envs_per_worker"], "times RLlib's 2 workers", num_envs=2 * each)
        ledger.note(
            "num_workers is not given. RLlib would start 2 workers; here their envs run in this "
            "process. --num-workers starts workers."
        )
    else:
        ledger.put(["num_envs_per_worker"], num_envs=each)
    if ledger.has("remote_worker_envs"):
        apart = ledger.read("remote_worker_envs", Switch)
        ledger.put(["remote_worker_envs"], vectorize="async" if apart else "sync")
    if ledger.has("num_gpus"):
        gpus = ledger.read("num_gpus", NonNegative)
        ledger.put(["num_gpus"], "one GPU is used" * (gpus > 1), device="cuda" if gpus else "cpu")
    ledger.copy("seed", "seed")
    ledger.copy("compress_observations", "compress")


def _env(ledger: Ledger) -> None:
    if ledger.has("env"):
        name, note = ledger.read("env", str).strip(), ""
        module, _, last = name.rpartition(".")
        if last in _EXAMPLE_ENVS and (not module or module.startswith("ray.")):
            name = _EXAMPLE_ENVS[last]
            note = "ours ends at 500 steps" * (name == "StatelessCartPole")
        elif re.fullmatch(r"(\w+\.)+[A-Za-z_]\w*", name):
            name = f"{module}:{last}"
        ledger.put(["env"], note, env=name)
    keywords = ledger.read("env_config", Keywords, {})
    note = "passed as keywords, not as one dict" * bool(keywords)
    if ledger.has("horizon"):
        keywords = {**keywords, "max_episode_steps": ledger.read("horizon", Size)}
    if ledger.has("env_config") or ledger.has("horizon"):
        ledger.put(["env_config", "horizon"], note, env_kwargs=keywords)


def round_steps(ledger: Ledger) -> int:
    """The steps of a round, once `rollout_len` has been translated."""
    return int(env_count(ledger) * ledger.effective("rollout_len"))


def env_count(ledger: Ledger) -> int:
    """The envs of all workers."""
    return int(max(1, ledger.effective("num_workers", 0)) * ledger.effective("num_envs"))


def translate_schedule(ledger: Ledger) -> None:
    """Iterations, evaluation and stop rules."""
    usual = 0 if ledger.algo in ("ppo", "a2c") else 1_000
    ledger.copy("timesteps_per_iteration", "report_steps", usual)
    ledger.copy("min_iter_time_s", "report_seconds")
    if ledger.algo != "ppo" and not ledger.has("min_iter_time_s"):
        ledger.note(
            "RLlib's iterations also last some seconds by default. Here steps alone end them, so "
            "that counters repeat. --report-seconds sets a least time."
        )
    ledger.copy("stop.training_iteration", "max_iterations")
    ledger.copy("stop.timesteps_total", "max_steps")
    ledger.copy("stop.time_total_s", "max_seconds")
    ledger.copy("stop.episode_reward_mean", "stop_return", note="judged after 100 episodes")
    ledger.copy("keep_checkpoints_num", "keep_checkpoints")
    if interval := ledger.read("evaluation_interval", Count):
        size = round_steps(ledger)
        batch = -(-ledger.effective("batch_steps", size) // size) * size
        steps = max(ledger.effective("report_steps"), batch)
        ledger.put(["evaluation_interval"], "in steps", eval_steps=interval * steps)
        ledger.copy("evaluation_num_episodes", "eval_episodes", 10)
    ledger.ignore("evaluation is off", "evaluation_interval", "evaluation_num_episodes")
