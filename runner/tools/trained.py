"""A run's checkpoint, loaded to be used and not trained. The run folder is only read."""

from collections.abc import Sequence
from contextlib import ExitStack, chdir, closing
from pathlib import Path

import torch
from torch import nn

from runner.callbacks.lightning.hooks import hooks_for
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.restore import choose_or_fetch
from runner.checkpoint.weight_files import weights_in
from runner.config.document import Problems
from runner.config.load import load_run_config
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.distributed.build import build_engine
from runner.distributed.checksums import with_shared_checksums
from runner.distributed.model import state_dict
from runner.distributed.model.late_shapes import shape_like
from runner.distributed.world import World
from runner.hf.pretrained import Pretrained
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.redaction import redact
from runner.runtime.run_folder import RunFolder
from runner.runtime.seeds import generators_restored, seed_everything
from runner.runtime.stopping import StopRequests
from runner.setup.check import check_code
from runner.setup.frozen_base import check_same_base
from runner.setup.lightning.data import builds_late
from runner.setup.lightning.users_trainer import former_layout
from runner.setup.loaders import Loaders
from runner.setup.objects import GivenObjects, build_objects, build_task
from runner.setup.ranks import align_task
from runner.setup.session import enter_session, for_these_processes
from runner.tasks import Lightning, Supervised
from runner.tasks.lightning.checkpoint_hooks import KEPT_AS, call_load_hooks
from runner.tasks.lightning.situation import Situation
from runner.trainer.evaluator import Evaluator
from runner.trainer.sync import StepSync
from runner.trainer.task_settings import TrainEvalModes, load_attributes

_CPU = torch.device("cpu")


class TrainedRun:
    """A checkpoint's task on this launch's processes, with its held-out data and no optimizer. Collective.

    Args:
        config_file: The run's config.yaml.
        which: `best`, `last`, a step, or a checkpoint's name or path.
        overrides: `key=value` texts, as on the command line.
        given: Objects that take the place of the config's.
        stack: Gets what must be closed.
        for_prediction: Whether the one set of data is `data.predict`, in the place of the test set.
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
            for key, message in check_code(given.taken_out_of(config), given):
                if key != ("data", "train"):
                    yield key, message

        callers_folder = Path.cwd()
        config, world = enter_session(for_these_processes(load_run_config(config_file, overrides, check)), stack)
        with chdir(callers_folder):  # which the paths that were given are relative to
            folder = RunFolder(config_file.parent)
            path = with_shared_checksums(world, lambda verify: choose_or_fetch(folder, which, verify))
            checkpoint = Checkpoint(path, world.device)
        self.config = config
        self.world = world
        self.checkpoint = checkpoint

        self.objects = build_objects(config, given, world, "predict" if for_prediction else "evaluate")
        self.task = self.objects.task
        # The run's batch size may have come from a DataLoader.
        batch_size = config.data.batch_size or checkpoint["about"]["definition"].get("data.batch_size")
        settings = config.data.model_copy(update={"batch_size": batch_size})
        self.loaders = Loaders(settings, config.seed, self.objects, world, checkpoint["about"]["size_is_default"])

        align_task(self.task, world)
        world.on_main(lambda: check_same_base(self.task, checkpoint))
        shape_like(self.task, checkpoint, _CPU)
        _load_settings(self.task, checkpoint)
        modes = TrainEvalModes(self.task)
        engine = build_engine(self.task, {}, config.train, world, stack)
        engine.sharding.load_state_dict(weights_in(checkpoint), path)
        hooks = stack.enter_context(closing(hooks_for(self.task, engine, world)))
        self.engine = engine
        self.modes = modes
        self.evaluator = Evaluator(engine, modes, StepSync(world, StopRequests()), world, Clock(), config.seed, hooks)


def trained_task(
    config: Config, checkpoint: Path, task: nn.Module | None = None, spill_to: Path | None = None
) -> nn.Module:
    """Return `task`, or else the one that `config` names, on the CPU and in eval mode with a checkpoint's weights.

    With `spill_to`, the weights of a run that shards them are kept in a mapped file in that folder.
    """
    saved = Checkpoint(checkpoint)
    if task is None:
        if redact(saved["about"]["config"]["task"]) not in (config.recorded()["task"], redact(config.task)):
            console.warn(f"The task in the run's config.yaml is not the one that {checkpoint.name} was trained with.")
        with in_project(config), generators_restored():
            task = build_task(config, World(_CPU) if spill_to else None, spill_to)
    if isinstance(task, Lightning) and builds_late(task):
        with in_project(config), generators_restored(), closing(task.host):
            task.host.attach(Situation(config, _CPU, former_layout(task.host.users_trainer, config)))
            task.host.prepare_data()
            seed_everything(config.seed)
            task.host.set_up("fit")
    check_same_base(task, saved)
    shape_like(task, saved, _CPU)
    state_dict.load(task, weights_in(saved), checkpoint)
    _load_settings(task, saved)
    return task.eval()


def _load_settings(task: nn.Module, checkpoint: Checkpoint) -> None:
    """Give a task what a checkpoint has of it besides tensors."""
    load_attributes(task, checkpoint)
    if isinstance(task, Pretrained | Supervised):
        vars(task.data_notes).update(checkpoint["about"]["data_notes"])
    if isinstance(task, Lightning) and f"state/{KEPT_AS}" in checkpoint:
        call_load_hooks(task.host, checkpoint[f"state/{KEPT_AS}"])
