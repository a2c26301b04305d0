"""A run's checkpoint on this launch's processes, with no optimizer. The run folder is only read."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from runner.callbacks.lightning.hooks import hooks_for
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.restore import choose_or_fetch
from runner.checkpoint.weight_files import weights_in
from runner.config.document import Problems
from runner.config.external.reconcile import reconcile
from runner.config.load import load_run_config
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.distributed.build import build_strategy
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.numerics import numerics
from runner.distributed.world import World, process_count
from runner.runtime.clock import Clock
from runner.runtime.run_folder import RunFolder
from runner.runtime.seeds import generators_restored
from runner.runtime.stopping import StopRequests
from runner.setup.check import check_code
from runner.setup.first_forward import shape_like
from runner.setup.frozen_base import check_same_base
from runner.setup.loaders import Loaders
from runner.setup.objects import GivenObjects, build_objects
from runner.setup.ranks import align_task
from runner.trainer.evaluator import Evaluator
from runner.trainer.sync import StepSync
from runner.trainer.task_settings import TrainEvalModes, load_task_settings


class TrainedRun:
    """The task with the weights of the checkpoint `which`, and its held-out data. Building it is collective.

    Args:
        stack: Gets what must be closed.
        for_prediction: Then the one set of data is `data.predict`, in the place of the test set.
    """

    def __init__(
        self,
        config_file: Path,
        which: str,
        overrides: Sequence[str],
        given: GivenObjects,
        stack: ExitStack,
        for_prediction: bool = False,
    ) -> None:
        def check(config: Config) -> Problems:
            return (each for each in check_code(given.taken_out_of(config), given) if each[0] != ("data", "train"))

        config = reconcile(load_run_config(config_file, overrides, check), process_count())
        self.world = world = stack.enter_context(World.joined(config.train, config.guard))
        path = with_shared_checksums(
            world, lambda verify: choose_or_fetch(RunFolder(config_file.parent), which, verify)
        )
        self.checkpoint = checkpoint = Checkpoint(path, world.device)
        self.config = config
        for context in (in_project(config), generators_restored(), numerics(config.train, world.device)):
            stack.enter_context(context)
        self.objects = build_objects(config, given, world, "predict" if for_prediction else "evaluate")
        self.task = task = self.objects.task
        # It may have come from a DataLoader.
        size = config.data.batch_size or checkpoint["about"]["definition"].get("data.batch_size")
        self.loaders = Loaders(config.data.model_copy(update={"batch_size": size}), config.seed, self.objects, world)
        align_task(task, world)
        world.on_main(lambda: check_same_base(task, checkpoint))
        shape_like(task, checkpoint, torch.device("cpu"))
        load_task_settings(task, checkpoint)
        modes = TrainEvalModes(task)
        strategy = stack.enter_context(closing(build_strategy(task, {}, config.train, world)))
        strategy.load_state_dict(weights_in(checkpoint), path)
        hooks = stack.enter_context(closing(hooks_for(task, strategy, world)))
        sync = StepSync(world, StopRequests())
        self.evaluator = Evaluator(task, strategy, modes, sync, world, Clock(), config.seed, hooks)
