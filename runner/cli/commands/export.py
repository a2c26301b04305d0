"""`lockstep export`: the trained model without the task around it."""

from pathlib import Path

from runner.checkpoint import store
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.checkpoint.weight_files import save_weights, weights_in
from runner.config.load import load_run_config
from runner.config.targets import in_project
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of
from runner.trainer.api import trained_task


def export(run_dir: Path, checkpoint: str, output: Path | None) -> Path:
    """Write the model of a run's `checkpoint`, and return the folder that it is in."""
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
    members = members_of(task)
    with in_project(config):
        if members.export:
            members.export(output)
        else:
            state = members.model.state_dict()
            save_weights(((plain_name(name), value) for name, value in state.items()), output)
    return output
