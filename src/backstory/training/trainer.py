"""`Trainer`: the one loop that joins a source, a learner and a run folder."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch

from backstory.acting.catalogue import open_source
from backstory.acting.source import Source
from backstory.algorithms.catalogue import LEARNERS
from backstory.algorithms.learner import Moment
from backstory.algorithms.optimizer import BadGradientError
from backstory.data.types import Tree
from backstory.errors import BackstoryWarning, InputError, RunError
from backstory.policy.devices import choose_device
from backstory.policy.policy import Policy
from backstory.settings import Settings
from backstory.training import loading
from backstory.training.checkpoint import write_checkpoint
from backstory.training.progress import Progress
from backstory.training.run_folder import RunFolder, open_checkpoint
from backstory.training.schedule import Schedule, crossed
from backstory.training.signals import stop_on_signals

Report = Mapping[str, Any]
Callback = Callable[["Trainer", Report], object]

# Rounding gives about 1e-6. Far more means that the model does not repeat itself.
_SUSPICIOUS_GAP = 1e-2


class Trainer:
    """Trains a policy. Use it in a `with` block, or call `close`.

    Args:
        out: a new run folder; None writes nothing.
        callbacks: each is called with the trainer and the report after every iteration.

    Attributes:
        settings, policy, out: as given or made.
        stop_reason: why `run` returned: a stop rule's name, a signal's, or what `stop` was told.
    """

    def __init__(
        self, settings: Settings, out: str | Path | None = None, callbacks: Iterable[Callback] = ()
    ) -> None:
        self._open(settings, out, callbacks, None, None)

    @classmethod
    def resume(
        cls,
        path: str | Path,
        *,
        out: str | Path | None = None,
        trust: bool = False,
        callbacks: Iterable[Callback] = (),
        **changes: Any,
    ) -> Self:
        """Go on from a run folder or a checkpoint, in that run's folder unless `out` names another.

        Other keywords change settings. A run that was given Python objects needs them again.
        """
        saved, folder = open_checkpoint(path)
        needed = (*loading.MODEL_OBJECTS, *loading.ENV_OBJECTS)
        settings = loading.saved_settings(saved, changes, needed, trust)
        if folder is not None and out is not None and Path(out).resolve() != folder.resolve():
            folder = None
        trainer = cls.__new__(cls)
        trainer._open(settings, out, callbacks, saved, folder)
        return trainer

    def _make_source(self) -> Source:
        return open_source(self.settings)

    def _open(
        self,
        settings: Settings,
        out: str | Path | None,
        callbacks: Iterable[Callback],
        saved: Tree | None,
        own_folder: Path | None,
    ) -> None:
        if not isinstance(settings, Settings):
            raise InputError(f"settings should be such as backstory.PPO(...), not {settings!r}")
        self.settings, self._callbacks = settings, list(callbacks)
        self.stop_reason: str | None = None
        self._schedule = Schedule(settings)
        self._progress = Progress.from_tree(saved["progress"]) if saved else Progress()
        self._report: Report = MappingProxyType(saved["report"] if saved else {})
        self._saved_at = self._progress.env_steps if own_folder else -1
        self._stop_request: str | None = None
        self._closed = self._half_learned = self._warned_of_gap = False
        self._random = torch.Generator().manual_seed(settings.seed).get_state()
        device = choose_device(settings.device)

        # The run folder comes last, so that bad input leaves nothing behind.
        with ExitStack() as resources, self._own_torch():
            self._source = source = self._make_source()
            resources.callback(source.close)
            self.policy = Policy(settings, source.observation_space, source.action_space).to(device)
            if saved:
                loading.restore_policy(self.policy, saved["policy"])
                torch.set_rng_state(torch.tensor(saved["torch_random"]))
            self._learner = LEARNERS[settings.algo](
                settings, self.policy, source.round_steps, source.exact_rounds
            )
            if saved:
                self._learner.restore(saved["learner"])
            if not source.start(self.policy, self._learner.state_rule, saved and saved["source"]):
                self._learner.truncate(None)
                _warn(
                    "the envs could not be restored, so the open episodes were truncated: "
                    "the run goes on, but not bit for bit as it would have"
                )
            source.publish(self._progress.version, self._progress.env_steps)

            self._folder: RunFolder | None = None
            plain = settings.to_dict()
            if saved and own_folder:
                self._folder = RunFolder.reopen(own_folder, plain, saved["folder"])
            elif out is not None:
                self._folder = RunFolder.create(out, plain, str(plain["env"]))
            if self._folder:
                resources.callback(self._folder.close)
            self.out = self._folder.path if self._folder else None
            self._resources = resources.pop_all()

    @contextmanager
    def _own_torch(self) -> Iterator[None]:
        """The run's own thread count and random numbers, whatever the caller does in between."""
        threads, random = torch.get_num_threads(), torch.get_rng_state()
        if self.settings.threads not in (None, threads):
            torch.set_num_threads(self.settings.threads or threads)
        torch.set_rng_state(self._random)
        try:
            with torch.enable_grad():
                yield
        finally:
            self._random = torch.get_rng_state()
            torch.set_rng_state(random)
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)

    def step(self) -> Report:
        """Train for one iteration, and return its report."""
        if self._closed:
            raise InputError("this trainer has been closed")
        progress, schedule = self._progress, self._schedule
        first_step, first_second = progress.env_steps, progress.seconds
        self._clock_zero = time.perf_counter() - first_second
        self._past_limit = schedule.limit_reached(first_step, first_second) is not None
        self._seconds = dict.fromkeys(("collect_seconds", "learn_seconds"), 0.0)
        self.policy.network.forget_packed_weights()
        with self._own_torch():
            while self._cycle() and not self._must_stop():
                if schedule.iteration_is_over(
                    first_step, progress.env_steps, progress.seconds - first_second
                ):
                    break
        progress.iteration += 1
        speed = (progress.env_steps - first_step) / (progress.seconds - first_second)
        self._report = report = self._make_report(speed)
        if self._folder:
            self._folder.write_report(report)
        if crossed(first_step, progress.env_steps, self.settings.checkpoint_steps):
            self._save_in_folder()
        for callback in self._callbacks:
            callback(self, report)
        return report

    def _cycle(self) -> bool:
        """Collect until the learner is ready, and learn. False if a stop came in between."""
        progress, learner = self._progress, self._learner
        lr = self._lr = self._schedule.learning_rate(progress.env_steps)
        while True:
            harvest = self._source.collect(learner.rounds)
            self._tick("collect_seconds")
            self._half_learned = True
            if harvest.steps is not None:
                progress.env_steps += len(harvest.steps)
                learner.add(harvest.steps)
            if harvest.cut_off:
                learner.truncate(harvest.cut_off)
            progress.add_episodes(harvest.episodes)
            if self._folder and harvest.episodes:
                self._folder.write_episodes(harvest.episodes, progress.seconds)
            if learner.ready:
                break
            self._half_learned = False
            if self._must_stop():
                return False
        try:
            learner.learn(Moment(progress.env_steps, progress.version, lr))
        except BadGradientError as error:
            env = self.settings.to_dict()["env"]
            raise RunError(f"env {env}, step {progress.env_steps:,} of the run: {error}") from None
        progress.version += 1
        self._half_learned = False
        self._source.publish(progress.version, progress.env_steps)
        self._tick("learn_seconds")
        return True

    def _tick(self, activity: str) -> None:
        now = time.perf_counter() - self._clock_zero
        self._seconds[activity] += now - self._progress.seconds
        self._progress.seconds = now

    def _must_stop(self) -> bool:
        limit = self._schedule.limit_reached(self._progress.env_steps, self._progress.seconds)
        return self._stop_request is not None or (limit is not None and not self._past_limit)

    def _make_report(self, steps_per_second: float) -> Report:
        progress, counters = self._progress, self._learner.counters
        report: dict[str, Any] = {
            "iteration": progress.iteration,
            "env_steps": progress.env_steps,
            "episodes": progress.episodes,
            "updates": counters.updates,
            "trained_steps": counters.trained_steps,
            "target_updates": counters.target_updates,
            "consumed_steps": counters.consumed_steps,
            "pending_steps": self._learner.pending_steps,
            "dropped_steps": counters.dropped_steps,
            **progress.means(),
            "seconds": progress.seconds,
            "steps_per_second": steps_per_second,
            **self._seconds,
            "lr": self._lr,
            **self._learner.report(),
        }
        gap = report["actor_learner_gap"]
        if gap is not None and gap > _SUSPICIOUS_GAP and not self._warned_of_gap:
            self._warned_of_gap = True
            _warn(
                f"actor_learner_gap is {gap:.2g}: the learner does not get the outputs that the "
                "actor got. `backstory check` looks for the cause in the model."
            )
        undefined = [k for k, v in report.items() if isinstance(v, float) and not math.isfinite(v)]
        return MappingProxyType(report | dict.fromkeys(undefined))

    def run(self) -> Report:
        """Train until a stop rule holds, `stop` is called, or Ctrl-C or SIGTERM comes.

        Writes a checkpoint if there is a run folder, and returns the last report.
        """
        with stop_on_signals(self.stop):
            try:
                while (reason := self._stop_request or self._stop_rule()) is None:
                    self.step()
            finally:
                self._stop_request = None
            self.stop_reason = reason
            self._save_in_folder()
        return self._report

    def _stop_rule(self) -> str | None:
        p = self._progress
        mean = p.means()["return_mean"]
        return self._schedule.stop_reason(p.iteration, p.env_steps, p.seconds, p.episodes, mean)

    def stop(self, reason: str = "stop") -> None:
        """Ask `run` to return after the current learning cycle. Any thread or callback may."""
        self._stop_request = reason

    def save(self, path: str | Path) -> None:
        """Write a checkpoint file, for `load` or `resume`."""
        write_checkpoint(Path(path), self._tree())

    def _tree(self) -> Tree:
        if self._half_learned:
            raise RunError(
                "learning was broken off midway, so there is no consistent state to save"
            )
        return {
            "settings": self.settings.to_dict(),
            "policy": loading.policy_tree(self.policy),
            "learner": self._learner.state(),
            "source": self._source.state(),
            "progress": self._progress.to_tree(),
            "report": dict(self._report),
            "torch_random": self._random.numpy(),
        }

    def _save_in_folder(self) -> None:
        steps = self._progress.env_steps
        if self._folder and steps != self._saved_at:
            self._folder.save(self._tree(), steps, self.settings.keep_checkpoints)
            self._saved_at = steps

    def close(self) -> None:
        """Save what the run folder does not have yet, and release the envs and the folder.

        After an env has failed, that is everything up to the last completed round of collection.
        """
        if self._closed:
            return
        self._closed = True
        with self._resources:
            if self._progress.env_steps and not self._half_learned:
                self._save_in_folder()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _warn(message: str) -> None:
    warnings.warn(message, BackstoryWarning, stacklevel=4)
