"""`lockstep export`: the trained model without the task around it."""

from pathlib import Path

from torch import nn

from runner import console
from runner.assembly.trained import trained_task
from runner.checkpoint import store
from runner.checkpoint.entries import within
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.weight_files import save_weights, weights_in
from runner.config.load import load_run_config
from runner.config.targets import surroundings
from runner.errors import InputError
from runner.folder.files import RunFolder
from runner.task import plain_name


def export(run_dir: Path, checkpoint: str, output: Path | None) -> Path:
    folder = RunFolder.existing(run_dir)
    output = (output or folder.path / "export").absolute()
    if output.resolve() == folder.path.resolve() or output.is_file():
        raise InputError(f"The export cannot go to {output}. Give a folder of its own.")
    config, source = load_run_config(folder.config), store.choose(folder, checkpoint)
    console.say(f"Exporting {source.name}.")
    if config.task is None:  # it was handed to `fit`, so there are only the tensors to go by
        saved = Checkpoint(source)
        weights = weights_in(saved)
        tied = {name: weights[first] for name, first in saved["about"]["tied"].items() if first in weights}
        whole = {**weights, **tied}
        save_weights((within(whole, "model.") or whole).items(), output)
        return output
    task = trained_task(config, source)
    model = getattr(task, "model", None)
    with surroundings(config):
        if callable(own := getattr(task, "export", None)):
            own(output)
        else:
            state = (model if isinstance(model, nn.Module) else task).state_dict()
            save_weights(((plain_name(name), value) for name, value in state.items()), output)
    return output
