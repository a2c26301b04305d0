"""Search for a width and a rate with Optuna. Each trial is cross-validated, and ends early if it falls behind.

Run it again to add trials. `lockstep status runs/search --over fold` then gives a row for each.
"""

import argparse
import statistics
from pathlib import Path

import optuna
from folds import FOLDS

import runner

CONFIG = Path(__file__).with_name("folds.yaml")
HOME = Path("runs/search")


def cross_validate(trial: optuna.Trial) -> float:
    """Return the mean of the folds' best validation losses."""
    width = trial.suggest_int("width", 8, 256, log=True)
    rate = trial.suggest_float("lr", 1e-4, 1e-1, log=True)

    def report(run: runner.Run) -> None:
        trial.report(run.metrics["val/loss"], run.config.vars["fold"] * run.config.train.epochs + run.epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    losses = []
    for fold in range(FOLDS):
        name = f"trial-{trial.number}-fold-{fold}"
        overrides = [f"name={name}", f"run_dir={HOME / name}", f"vars.fold={fold}"]
        overrides += [f"task.model.width={width}", f"optimizer.lr={rate:.3g}"]
        result = runner.fit(CONFIG, overrides=overrides, callbacks=[runner.on("after_eval", report)])
        losses.append(result.best_loss)
    return statistics.fmean(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    trials = parser.parse_args().trials

    HOME.mkdir(parents=True, exist_ok=True)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(HOME / "study.log")))
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(study_name="digits", storage=storage, pruner=pruner, load_if_exists=True)
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
    study.optimize(cross_validate, n_trials=trials)
    print(f"Trial {study.best_trial.number} is the best, with a loss of {study.best_value:.4f}: {study.best_params}")


if __name__ == "__main__":
    main()
