"""Sweeps the learning rate under Ray Tune. Needs: pip install "ray[tune]"."""

import argparse
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import backstory

WORKERS = 1  # in each trial; 0 steps the envs in the trial's own process


def train(config: dict, max_steps: int, out: Path) -> None:
    from ray import tune

    settings = backstory.PPO(
        env="StatelessCartPole", num_workers=WORKERS, threads=1, max_steps=max_steps, **config
    )
    with backstory.Trainer(
        settings,
        out=out / "runs" / tune.get_context().get_trial_id(),
        callbacks=[lambda trainer, report: tune.report(dict(report))],
    ) as trainer:
        trainer.run()


def sweep(max_steps: int, out: Path) -> None:
    from ray import tune

    trial = tune.with_parameters(train, max_steps=max_steps, out=out)
    # A trial reserves one CPU for its learner, and one for each of its workers.
    cpus = tune.PlacementGroupFactory([{"CPU": 1}] * (1 + WORKERS))
    results = tune.Tuner(
        tune.with_resources(trial, cpus),
        param_space={"lr": tune.grid_search([3e-4, 3e-3])},
        run_config=tune.RunConfig(storage_path=str(out), verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]
    best = results.get_best_result("return_mean", "max")
    print(f"best: {best.config}, with a mean return of {best.metrics['return_mean']:.1f}")


@contextmanager
def ray_on_loopback(cpus: int) -> Iterator[None]:
    """A Ray that stays on this machine. On a cluster, call `ray.init(address=...)` instead."""
    with tempfile.TemporaryDirectory() as home:
        # Unless this file is in its home, Ray asks cloud metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ.update(
            PYTHONUSERBASE=site.getuserbase(),
            HOME=home,
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too: listen on loopback only
            RAY_USAGE_STATS_ENABLED="0",
        )
        import ray  # It reads those variables when it is imported.

        with ray.init(
            "local", num_cpus=cpus, num_gpus=0, resources={"TPU": 0}, include_dashboard=False
        ):
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=100_000)
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"))
    parser.add_argument("--cpus", type=int, default=4, help="how many the trials may reserve")
    arguments = parser.parse_args()
    with ray_on_loopback(arguments.cpus):
        sweep(arguments.max_steps, arguments.out.resolve())


if __name__ == "__main__":
    main()
