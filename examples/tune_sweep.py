"""Sweeps the learning rate under Ray Tune. Needs: pip install "ray[tune]"."""

import argparse
from pathlib import Path

from ray import tune

import backstory
from backstory.acting.workers.cluster import connected

WORKERS = 1  # in each trial; 0 steps the envs in the trial's own process


def train(config: dict, max_steps: int, out: Path) -> None:
    settings = backstory.PPO(
        env="StatelessCartPole", num_workers=WORKERS, threads=1, max_steps=max_steps, **config
    )
    with backstory.Trainer(
        settings,
        out=out / "runs" / tune.get_context().get_trial_id(),
        callbacks=[lambda trainer, report: tune.report(dict(report))],
    ) as trainer:
        trainer.run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=100_000)
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"))
    parser.add_argument("--cpus", type=int, default=4, help="how many the trials may reserve")
    arguments = parser.parse_args()
    out = arguments.out.resolve()

    trial = tune.with_parameters(train, max_steps=arguments.max_steps, out=out)
    # A trial reserves one CPU for its learner, and one for each of its workers.
    cpus = tune.PlacementGroupFactory([{"CPU": 1}] * (1 + WORKERS))
    # Backstory's own loopback-only Ray. On a cluster, call ray.init(address=...) instead.
    with connected(None, arguments.cpus):
        results = tune.Tuner(
            tune.with_resources(trial, cpus),
            param_space={"lr": tune.grid_search([3e-4, 3e-3])},
            run_config=tune.RunConfig(storage_path=str(out), verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]
    best = results.get_best_result("return_mean", "max")
    print(f"best: {best.config}, with a mean return of {best.metrics['return_mean']:.1f}")


if __name__ == "__main__":
    main()
