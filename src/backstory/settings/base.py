"""The settings that every algorithm has."""

import difflib
import json
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from backstory.errors import InputError
from backstory.settings.plain import plain
from backstory.settings.spaces import SpaceChoice
from backstory.settings.values import (
    MEMORIES,
    Count,
    Device,
    EncoderChoice,
    EnvChoice,
    Fraction,
    Keywords,
    Layers,
    MemoryChoice,
    Names,
    NonNegative,
    Positive,
    Real,
    SequenceLength,
    Size,
    Switch,
    Word,
    setting,
)

ENV, MODEL, SEQUENCES, LEARNING, RUN = "Environment", "Model", "Sequences", "Learning", "Run"
Critic = Annotated[Literal["shared", "separate", "feedforward"], Word]

ALGORITHMS: dict[str, type["Settings"]] = {}
"""Every settings class that has an `algo` name, by that name."""


class Settings(BaseModel):
    """Frozen, validated settings. A default of None that depends on others is filled in."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)
    algo: ClassVar[str]

    env: EnvChoice = setting(None, ENV, "Built-in name, Gymnasium id, module:id or module:Class.")
    env_kwargs: Keywords = setting({}, ENV, "Keywords for the env, as a JSON object.")
    num_envs: Size = setting(16, ENV, "Envs in each worker.")
    vectorize: Annotated[Literal["sync", "async"], Word] = setting(
        "sync", ENV, "Step the envs in this process (sync) or in subprocesses (async)."
    )
    num_workers: Count = setting(
        0, ENV, "Ray workers that step envs; 0 steps them in this process."
    )
    ray_address: str | None = setting(None, ENV, "A Ray cluster to join. Default: start one here.")
    max_worker_restarts: Count = setting(10, ENV, "How often in a row a worker may be replaced.")
    collect_while_learning: Switch = setting(
        False, ENV, "Workers take the next round during the updates. Replay algorithms only."
    )
    observation_space: SpaceChoice = setting(None, ENV, "For serve, in place of env: JSON.")
    action_space: SpaceChoice = setting(None, ENV, "For serve, in place of env: JSON.")
    env_timeout_seconds: Positive = setting(
        120.0, ENV, "How long a subprocess env or a worker may stay silent."
    )
    ignore_keys: Names = setting((), ENV, "Observation keys to leave out; a.b for a nested one.")
    seed: Count = setting(0, ENV, "Seeds the envs, the weights and every draw.")
    device: Device = setting("auto", ENV, "auto, cpu or cuda.")
    threads: Size | None = setting(None, ENV, "CPU threads. Default: as many as torch uses.")
    compiled: Switch = setting(True, ENV, "Use the compiled CPU kernels; false runs plain torch.")

    encoder: EncoderChoice = setting((64,), MODEL, "Layer sizes, or module:Class.")
    activation: Annotated[Literal["tanh", "relu", "elu", "silu", "gelu"], Word] = setting(
        "tanh", MODEL, "After each encoder and head layer: tanh, relu, elu, silu or gelu."
    )
    memory: MemoryChoice = setting("lstm", MODEL, f"{', '.join(MEMORIES)} or module:Class.")
    memory_size: Size | None = setting(
        None, MODEL, "Width of the memory. Default: 64. With none, of dense layers in its place."
    )
    memory_layers: Size | None = setting(None, MODEL, "Layers of the memory. Default: 1.")
    memory_kwargs: Keywords = setting({}, MODEL, "Keywords for the memory, as a JSON object.")
    attention_len: Size | None = setting(
        None, MODEL, "Past steps that each attention layer sees. Default: 32."
    )
    head_layers: Layers = setting((), MODEL, "Hidden layer sizes of each head.")
    prev_action: Switch = setting(False, MODEL, "Show the model its previous action.")
    prev_reward: Switch = setting(False, MODEL, "Show the model the previous raw reward.")
    frame_stack: Size = setting(1, MODEL, "Show the model this many observations at once.")
    image_codes: Size | None = setting(
        None, MODEL, "Images are grids of this many codes, from 0: also show them one-hot."
    )
    normalize_obs: Switch = setting(
        True,
        MODEL,
        "Standardise Box observations; images by channel, but not for your own encoder.",
    )
    normalize_reward: Switch = setting(True, MODEL, "Scale rewards by the spread of the return.")
    clip_obs: Positive | None = setting(10.0, MODEL, "Bound on a standardised observation.")
    clip_reward: Positive | None = setting(
        None, MODEL, "Bound on the reward that is learned from. Default: 10 if it is scaled."
    )

    rollout_len: Size = setting(128, SEQUENCES, "Steps that each env takes in a round.")
    reset_each_round: Switch = setting(False, SEQUENCES, "Truncate every episode after a round.")
    batch_mode: Annotated[Literal["truncate_episodes", "complete_episodes"], Word] = setting(
        "truncate_episodes", SEQUENCES, "complete_episodes holds an episode until it ends."
    )
    max_held_len: Size = setting(1_000_000, SEQUENCES, "Longest episode that may be held whole.")
    seq_len: SequenceLength = setting(32, SEQUENCES, 'Most steps in a sequence, or "episode".')
    seq_stride: Size | None = setting(
        None, SEQUENCES, "Steps between the starts of sequences. Default: seq_len."
    )
    compress: Switch = setting(
        False, SEQUENCES, "LZ4 for observations in a replay, or sent by workers or clients."
    )

    gamma: Fraction = setting(0.99, LEARNING, "Discount.")
    lr: NonNegative = setting(1e-3, LEARNING, "Adam's learning rate.")
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], Word] = setting(
        "constant", LEARNING, "constant, or a linear or cosine fall from lr to lr_end."
    )
    lr_end: NonNegative | None = setting(None, LEARNING, "Where the schedule ends. Default: 0.")
    lr_decay_steps: Size | None = setting(
        None, LEARNING, "Steps that the schedule takes. Default: max_steps."
    )
    adam_epsilon: Positive = setting(1e-5, LEARNING, "Added to Adam's denominator.")
    max_grad_norm: Positive | None = setting(0.5, LEARNING, "Bound on the gradient's norm.")

    report_steps: Count = setting(0, RUN, "An iteration lasts until a multiple of this is crossed.")
    report_seconds: NonNegative = setting(0.0, RUN, "An iteration lasts at least this long.")
    checkpoint_steps: Size | None = setting(
        1_000_000, RUN, "Steps between checkpoints. One is also written at the end."
    )
    keep_checkpoints: Size = setting(3, RUN, "How many of the newest checkpoints are kept.")
    loggers: Names = setting((), RUN, "Live curves: tensorboard, visdom, or visdom=URL.")
    eval_steps: Size | None = setting(
        None, RUN, "Steps between evaluations. The best one's checkpoint is kept as best.ckpt."
    )
    eval_episodes: Size = setting(20, RUN, "Episodes in each of those evaluations.")
    trace: Switch = setting(False, RUN, "Record the steps of every minibatch in trace.jsonl.")
    max_steps: Size | None = setting(None, RUN, "Stop after this many env steps.")
    max_iterations: Size | None = setting(None, RUN, "Stop after this many iterations.")
    max_seconds: Positive | None = setting(None, RUN, "Stop after this much training time.")
    stop_return: Real | None = setting(
        None, RUN, "Stop when the mean return of the last 100 episodes reaches this."
    )

    def __init__(self, /, **values: Any) -> None:
        algo = values.pop("algo", self.algo)
        if str(algo).strip().lower() != self.algo:
            raise InputError(f"algo = {algo!r} does not fit the class {type(self).__name__}")
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError("; ".join(map(self._explain, error.errors()))) from None
        self._complete()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "algo" in vars(cls):
            ALGORITHMS[cls.algo] = cls

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        # A subclass that only changes a default keeps the setting's group and description.
        for name, field in cls.model_fields.items():
            inherited = getattr(cls.__base__, "model_fields", {}).get(name)
            if field.description is None and isinstance(inherited, FieldInfo):
                field.description = inherited.description
                field.json_schema_extra = inherited.json_schema_extra

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some settings changed."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**given, **changes})

    def to_dict(self) -> dict[str, Any]:
        """Every setting as JSON data. A Python object is only described."""
        data = {"algo": self.algo, **dict(self)}
        # These follow other settings, and must go on doing so when a saved file is edited.
        for name in ("seq_stride", "clip_reward"):
            if getattr(self.replace(**{name: None}), name) == data[name]:
                data[name] = None
        data = {name: [*v] if isinstance(v, tuple) else v for name, v in data.items()}
        return dict(json.loads(json.dumps(plain(data))))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """`replace`, under pydantic's name, whose own method would not validate."""
        return self.replace(**update) if update else super().model_copy(deep=deep)

    @classmethod
    def _explain(cls, problem: Any) -> str:
        name = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            return f"{name} = {reprlib.repr(problem['input'])} {reason}"
        owners = [other.__name__ for other in ALGORITHMS.values() if name in other.model_fields]
        if owners:
            return f"{name} does not apply to {cls.__name__}; it belongs to {', '.join(owners)}"
        nearest = difflib.get_close_matches(name.lower(), [*cls.model_fields, "algo"], 1, 0.6)
        nearest = [SYNONYMS[name]] if SYNONYMS.get(name) in cls.model_fields else nearest
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        return f"unknown setting {name[:80]!r}{hint}"

    def _fill(self, name: str, value: Any) -> None:
        if getattr(self, name) is None:
            self.__dict__[name] = value

    def _only_when(self, applies: bool, condition: str, *names: str) -> None:
        """Refuse any of `names` that was moved from its default although it has no effect."""
        for name in names:
            if not applies and getattr(self, name) != type(self).model_fields[name].default:
                raise InputError(f"{name} has no effect here: it needs {condition}")

    def _complete(self) -> None:
        """Check the settings against each other, and fill in dependent defaults."""
        self._complete_env()
        self._complete_model()
        self._only_when(self.seq_len != "episode", "a number as seq_len", "seq_stride")
        if self.seq_len != "episode":
            self._fill("seq_stride", self.seq_len)
            if self.seq_stride is not None and self.seq_stride > self.seq_len:
                raise InputError(
                    f"seq_stride {self.seq_stride} is more than seq_len {self.seq_len}, "
                    "so the steps between sequences would never be trained"
                )
        self._only_when(self.eval_steps is not None, "eval_steps", "eval_episodes")
        decays = self.lr_schedule != "constant"
        self._only_when(decays, "lr_schedule linear or cosine", "lr_end", "lr_decay_steps")
        if decays:
            self._fill("lr_end", 0.0)
            self._fill("lr_decay_steps", self.max_steps)
            if self.lr_decay_steps is None:
                raise InputError(
                    f"lr_schedule {self.lr_schedule} needs max_steps or lr_decay_steps"
                )

    def _complete_env(self) -> None:
        ready = hasattr(self.env, "num_envs") and not callable(self.env)
        self._only_when(not ready, "an env that Backstory builds", "env_kwargs", "vectorize")
        self._only_when(not ready, "an env that Backstory builds", "num_workers")
        for_workers = ("ray_address", "max_worker_restarts", "collect_while_learning")
        self._only_when(self.num_workers > 0, "num_workers above 0", *for_workers)
        replays = "replay_steps" in type(self).model_fields
        self._only_when(replays, "DQN, R2D2 or ACER", "collect_while_learning")
        self._only_when(self.env is None, "to replace env", "observation_space", "action_space")
        if ready:
            if "num_envs" in self.model_fields_set and self.num_envs != self.env.num_envs:
                raise InputError(
                    f"num_envs is {self.num_envs}, but the vector env holds {self.env.num_envs}"
                )
            self.__dict__["num_envs"] = int(self.env.num_envs)

    def _complete_model(self) -> None:
        self._only_when(self.memory == "attention", "memory attention", "attention_len")
        self._only_when(isinstance(self.encoder, tuple), "layer sizes as encoder", "image_codes")
        takes_keywords = self.memory not in ("none", "lstm", "gru")
        self._only_when(takes_keywords, "memory attention, lru or your own", "memory_kwargs")
        if self.memory in MEMORIES and (self.memory != "none" or self.memory_size is not None):
            self._fill("memory_size", 64)
            self._fill("memory_layers", 1)
        elif self.memory == "none":
            self._only_when(False, "a memory or a memory_size", "memory_layers")
        if self.memory == "attention":
            self._fill("attention_len", 32)
        self._only_when(self.normalize_obs or self.clip_obs is None, "normalize_obs", "clip_obs")
        if self.normalize_reward:
            self._fill("clip_reward", 10.0)


SYNONYMS = {
    "learning_rate": "lr",
    "total_timesteps": "max_steps",
    "n_steps": "rollout_len",
    "batch_size": "minibatch_steps",
    "buffer_size": "replay_steps",
    "learning_starts": "warmup_steps",
    "algorithm": "algo",
}
