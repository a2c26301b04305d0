"""`lockstep export`: the trained model without the task around it."""

from pathlib import Path

from runner.checkpoint import store
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.checkpoint.weight_files import save_weights, under_every_key
from runner.config.load import load_run_config
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.runtime import console, own_files
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of
from runner.trainer.api import trained_task


def export(run_dir: Path, checkpoint: str, output: Path | None) -> Path:
    """Write the model of a run's `checkpoint`, and return the folder that it is in."""
    folder = RunFolder.existing(run_dir)
    output = (output or folder.path / "export").absolute()
    if output.resolve() == folder.path.resolve() or output.is_file() or RunFolder(output).is_run():
        raise InputError(f"The export cannot go to {output}. Give a folder of its own.")
    config, source = load_run_config(folder.config), store.choose(folder, checkpoint)
    console.say(f"Exporting {source.name}.")
    owner = own_files.owner_of(output, folder)
    if output.exists():
        # Earlier releases listed nothing, and their exports went here.
        trusted = output == folder.path / "export" and not own_files.is_listed(output)
        with own_files.publishing(output, owner, trusted and _is_from_earlier_release(source)) as staging:
            _write(config, source, staging)
        return output
    try:
        _write(config, source, output)
    finally:
        if output.is_dir():
            own_files.list_as_own(output, owner)
    return output


def _is_from_earlier_release(checkpoint: Path) -> bool:
    """Whether a checkpoint is from before Lockstep listed the files of its exports."""
    return "provenance" not in Checkpoint(checkpoint)["about"]


def _write(config: Config, source: Path, output: Path) -> None:
    if config.task is None:  # it was handed to `fit`, so there are only the tensors to go by
        whole = under_every_key(Checkpoint(source))
        save_weights((within(whole, "model.") or whole).items(), output)
        return
    # Beside the export, where there is room for a model: $TMPDIR may be in memory.
    members = members_of(trained_task(config, source, spill_to=next(filter(Path.is_dir, (output, *output.parents)))))
    with in_project(config):
        if members.export:
            members.export(output)
        else:
            save_weights(((plain_name(name), value) for name, value in members.model.state_dict().items()), output)
