"""The two ways to serve: with a trainer that learns from the clients, or a finished policy."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import MappingProxyType

from backstory.acting.source import Source
from backstory.data.steps import StateRule
from backstory.data.types import Tree
from backstory.errors import InputError, RunError
from backstory.policy.policy import Policy
from backstory.serving.actors import Actors
from backstory.serving.address import Address
from backstory.serving.desk import Desk
from backstory.serving.limits import Limits
from backstory.serving.listener import Listener
from backstory.serving.source import ServerSource
from backstory.training.progress import Iteration
from backstory.training.reports import Report
from backstory.training.signals import stop_on_signals
from backstory.training.trainer import Trainer

# A checkpoint is written early once this much has been taken, which bounds the journal.
_MOST_UNSAVED_BYTES = 2**28


class ServerTrainer(Trainer):
    """A trainer whose steps come from clients. Call `serve` in place of `run`."""

    _listener: Listener
    _has_drained = False
    _steps_its_envs = False
    _staged: tuple[int, int] | None = None  # the steps and the serial of the last tree made

    def _make_source(self) -> Source:
        s = self.settings
        for name in ("num_workers", "reset_each_round"):
            if getattr(s, name):
                raise InputError(f"{name} has no effect here: the clients run the envs")
        self._server = ServerSource(s)
        self._server.count_steps = self._count_steps
        self._server.count_dropped = self._count_dropped
        return self._server

    def _count_steps(self) -> tuple[int, int, int]:
        counters = self._learner.counters
        return counters.consumed_steps, self._learner.pending_steps, counters.dropped_steps

    def _count_dropped(self, steps: int) -> None:
        self._progress.env_steps += steps
        self._learner.counters.dropped_steps += steps

    def serve(
        self, address: Address, listening: socket.socket, limits: Limits, ready: Callable[[], None]
    ) -> Report:
        """Answer and learn until a stop rule holds or a signal comes. Returns the last report."""
        if self._folder is None:
            raise InputError("serve needs a run folder for its journal; give --out")
        server, progress = self._server, self._progress
        server.open(self._folder.path, limits, progress.env_steps, progress.episodes)
        server.desk.report = dict(self._report)
        if server.is_new or self._checkpoint_steps() != progress.env_steps:
            # Only a checkpoint can say where in the journal to go on.
            self._folder.save(self._tree(), progress.env_steps, self.settings.keep_checkpoints)
        self._listener = Listener(server.desk, address, listening)
        with self._stoppable(), self._noting_failure(), self._listener:
            ready()
            self.run()
            self._listener.stop_taking_steps()
            if self.stop_reason != "stop_return" and not self._has_drained:
                self._report_last_steps()
        self._trim_journal()
        return self._report

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A resume learns the same from the same journal, so it would fail in the same way."""
        try:
            yield
        except Exception:
            if self._half_learned:
                with suppress(RunError):  # A full disk must not hide the error that came first.
                    self._server.note_failure()
            raise

    def _report_last_steps(self) -> None:
        """The stop came between two iterations, so the last report may lack some steps."""
        if self._server.inbox.account().queued_steps or not self._report:
            self.stop(str(self.stop_reason))
            self.step()
            self._outputs.save(self._progress, self._tree)

    def _cycle(self, iteration: Iteration) -> bool:
        self._trim_journal()
        if self._server.unsaved_bytes > _MOST_UNSAVED_BYTES:
            self._outputs.save(self._progress, self._tree)
        return super()._cycle(iteration)

    def _make_report(self, iteration: Iteration) -> Report:
        server, reason = self._server, self._stop_request or self._stop_rule()
        # More episodes would move the mean that met `stop_return`, so they stay in the journal.
        if reason not in (None, "stop_return") and not self._has_drained:
            self._listener.stop_taking_steps()
            while (harvest := server.take(0)) is not None:
                self._absorb(harvest)
            self._has_drained = True
            self.stop(str(reason))
        server.desk.report = report = {**super()._make_report(iteration), **server.report()}
        return MappingProxyType(report)

    def _tree(self) -> Tree:
        tree = super()._tree()
        self._staged = self._progress.env_steps, tree["source"]["server"].get("serial", 0)
        return tree

    def _checkpoint_steps(self) -> int:
        return int(self._folder.position()["checkpoint_steps"]) if self._folder else -1

    def _trim_journal(self) -> None:
        """A tree may have gone to `best.ckpt`, from which a resume does not start."""
        if self._staged is not None and self._staged[0] == self._checkpoint_steps():
            self._server.inbox.journal.trim(self._staged[1])
            self._server.unsaved_bytes = 0
        self._staged = None


def serve_policy(
    policy: Policy,
    address: Address,
    listening: socket.socket,
    limits: Limits,
    ready: Callable[[], None],
) -> None:
    """Answer with a policy's best actions until a signal comes."""
    desk = Desk(Actors(policy, StateRule(), primed=True), limits, None)
    signals: list[str] = []
    with stop_on_signals(signals.append), Listener(desk, address, listening):
        ready()
        while not signals:
            time.sleep(0.1)
            desk.require_sound()
