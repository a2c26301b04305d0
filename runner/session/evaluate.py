"""`lockstep eval`: a checkpoint's metrics on the validation and test sets. The run folder is only read."""

from collections.abc import Sequence
from pathlib import Path

from runner import console
from runner.assembly.check import check_code
from runner.assembly.feeds import Feeds
from runner.assembly.objects import Given, build_objects
from runner.backends.choose import make_backend
from runner.backends.numerics import numerics
from runner.backends.world import World, process_count
from runner.checkpoint import store
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.weight_files import weights_in
from runner.checkpoint.weights import write_weights
from runner.clock import Clock
from runner.config.load import load_run_config
from runner.config.targets import surroundings
from runner.errors import Exit, InputError
from runner.folder.files import RunFolder, to_json
from runner.launch_settings.reconcile import reconcile
from runner.optim.optimizers import Optimizers
from runner.progress import Progress
from runner.stopping import StopRequests
from runner.training.agreement import Agreement, Interrupted
from runner.training.evaluation import Evaluator
from runner.training.modes import Modes


def evaluate(config_file: str, which: str, overrides: Sequence[str]) -> Exit:
    config = reconcile(load_run_config(Path(config_file), overrides, check_code), process_count())
    if not config.data.val and not config.data.test:
        raise InputError(f"{config_file} has no validation or test set. Give one, as in data.val._target_=...")
    world = World.join(config)
    path = world.on_main(lambda: store.choose(RunFolder(Path(config_file).parent), which))
    checkpoint = Checkpoint(path)
    if not config.data.batch_size:  # it came from a DataLoader
        config = config.replacing({"data.batch_size": checkpoint["about"]["definition"].get("data.batch_size")})
    with surroundings(config), numerics(config):
        objects = build_objects(config, Given(), world, with_training_data=False)
        feeds, modes = Feeds(config, objects, world), Modes(objects.task)
        backend = make_backend(objects.task, Optimizers(objects.task, config, None), config, world)
        write_weights(backend, weights_in(checkpoint), path)
        evaluator = Evaluator(backend, modes, Agreement(backend, Progress(), StopRequests()), Clock())
        try:
            metrics = evaluator.measure("val", feeds.held_out("val"))
            metrics |= evaluator.measure("test", feeds.held_out("test"))
        except Interrupted:
            return Exit.INTERRUPTED
    console.say(to_json({"checkpoint": str(path), "step": checkpoint["state/progress"]["step"], **metrics}))
    return Exit.DONE
