"""The counters that do not belong to a learner."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean

from backstory.data.steps import Episode
from backstory.data.types import Tree
from backstory.training.schedule import RECENT_EPISODES


@dataclass
class Progress:
    """How far a run has come. `version` counts the learning cycles, and so names the weights."""

    iteration: int = 0
    env_steps: int = 0
    episodes: int = 0
    version: int = 0
    seconds: float = 0.0
    recent: list[Episode] = field(default_factory=list)

    def add_episodes(self, episodes: Sequence[Episode]) -> None:
        """Count finished episodes."""
        self.episodes += len(episodes)
        if episodes:
            self.recent = [*self.recent, *episodes][-RECENT_EPISODES:]

    def means(self) -> dict[str, float | None]:
        """Over the last 100 episodes; `success_rate` over those whose `info` said."""
        columns = {
            "return_mean": [episode.total for episode in self.recent],
            "length_mean": [episode.length for episode in self.recent],
            "success_rate": [e.success for e in self.recent if e.success is not None],
        }
        return {name: fmean(values) if values else None for name, values in columns.items()}

    def to_tree(self) -> Tree:
        """For a checkpoint."""
        return {**asdict(self), "recent": [list(episode) for episode in self.recent]}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Progress":
        """The inverse of `to_tree`."""
        return cls(**{**tree, "recent": [Episode(*episode) for episode in tree["recent"]]})
