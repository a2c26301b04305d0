"""`lockstep eval`: a checkpoint's metrics on the validation and test sets. The run folder is only read."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from runner.checkpoint import store
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.weight_files import weights_in
from runner.config.external.reconcile import reconcile
from runner.config.load import load_run_config
from runner.config.targets import in_project
from runner.distributed.build import build_strategy
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.numerics import numerics
from runner.distributed.world import World, process_count
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.errors import Exit, InputError
from runner.runtime.run_folder import RunFolder, to_json
from runner.runtime.stopping import StopRequests
from runner.trainer.evaluator import Evaluator
from runner.trainer.setup.check import check_code
from runner.trainer.setup.first_forward import shape_like
from runner.trainer.setup.loaders import Loaders
from runner.trainer.setup.objects import GivenObjects, build_objects
from runner.trainer.setup.ranks import align_task
from runner.trainer.sync import Interrupted, StepSync
from runner.trainer.task_settings import TrainEvalModes, load_epoch_settings


def evaluate(config_file: str, which: str, overrides: Sequence[str]) -> Exit:
    """Print the metrics of the checkpoint `which`, of the run whose config.yaml is `config_file`."""
    config = reconcile(load_run_config(Path(config_file), overrides, check_code), process_count())
    if not config.data.val and not config.data.test:
        raise InputError(f"{config_file} has no validation or test set. Give one, as in data.val._target_=...")
    world = World.join(config.train, config.guard)
    path = with_shared_checksums(world, lambda verify: store.choose(RunFolder(Path(config_file).parent), which, verify))
    checkpoint = Checkpoint(path)
    if not config.data.batch_size:  # it came from a DataLoader
        config = config.replacing({"data.batch_size": checkpoint["about"]["definition"].get("data.batch_size")})
    with in_project(config), numerics(config.train, world.device):
        objects = build_objects(config, GivenObjects(), world, with_training_data=False)
        task, loaders = objects.task, Loaders(config.data, config.seed, objects, world)
        align_task(task, world)
        shape_like(task, checkpoint, torch.device("cpu"))
        load_epoch_settings(task, checkpoint)
        modes = TrainEvalModes(task)
        with closing(build_strategy(task, {}, config.train, world)) as strategy:
            strategy.load_state_dict(weights_in(checkpoint), path)
            evaluator = Evaluator(task, strategy, modes, StepSync(world, StopRequests()), world, Clock(), config.seed)
            try:
                metrics = evaluator.measure("val", loaders.held_out("val"))
                metrics |= evaluator.measure("test", loaders.held_out("test"))
            except Interrupted:
                return Exit.INTERRUPTED
    console.say(to_json({"checkpoint": str(path), "step": checkpoint["state/progress"]["step"], **metrics}))
    return Exit.DONE
