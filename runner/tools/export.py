"""`lockstep export`: the trained model without the task around it."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.restore import choose_or_fetch
from runner.checkpoint.shards import read_whole
from runner.checkpoint.tensor_files import within
from runner.checkpoint.weight_files import save_weights, under_every_key
from runner.config.load import load_run_config
from runner.config.schema import Config
from runner.config.targets import in_project
from runner.hf.pretrained import Pretrained
from runner.runtime import console, own_files
from runner.runtime.errors import InputError, suggest
from runner.runtime.run_folder import RunFolder
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of
from runner.tools.trained import trained_task

_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_NO_ADAPTER = "--adapter is for a task of runner.hf with lora, in the run's config. Leave it out."


def export(
    run_dir: Path, checkpoint: str, output: Path | None, adapter: bool = False, dtype: str | None = None
) -> Path:
    """Write the model of one of a run's checkpoints, and return the folder that it is in.

    Args:
        run_dir: The run folder.
        checkpoint: `best`, `last`, a step, a name or a path.
        output: The folder to write. Default: `export` in the run folder.
        adapter: Whether to write only a LoRA adapter, in place of merged weights.
        dtype: The name of the type for floating-point weights. Default: as they are.
    """
    torch_dtype = _parse_dtype(dtype)
    folder = RunFolder.existing(run_dir)
    default_output = folder.path / "export"
    output = (output or default_output).absolute()
    if output.resolve() == folder.path.resolve() or output.is_file() or RunFolder(output).is_run():
        raise InputError(f"The export cannot go to {output}. Give a folder of its own.")
    config = load_run_config(folder.config)
    source = choose_or_fetch(folder, checkpoint)
    console.say(f"Exporting {source.name}.")

    trusted = False
    if output == default_output and not own_files.is_listed(output):
        trusted = Checkpoint(source)["about"]["has_unlisted_exports"]
    with own_files.publishing(output, own_files.owner_of(output, folder), trusted) as staging:
        if config.task is None:
            _write_tensors(source, staging, adapter, torch_dtype)
        else:
            _write_task(config, source, staging, adapter, torch_dtype)
    return output


def _parse_dtype(name: str | None) -> torch.dtype | None:
    if not name:
        return None
    if name.lower() not in _DTYPES:
        raise InputError(f"--dtype cannot be {name}. {suggest(name, _DTYPES)}")
    return _DTYPES[name.lower()]


def _write_tensors(source: Path, output: Path, adapter: bool, dtype: torch.dtype | None) -> None:
    """Export a run whose task was handed to `fit`, so that there are only the checkpoint's tensors to go by."""
    if adapter:
        raise InputError(_NO_ADAPTER)
    task_weights = under_every_key(Checkpoint(source))
    model_weights = within(task_weights, "model.") or task_weights
    save_weights(_cast(model_weights.items(), dtype), output)


def _write_task(config: Config, source: Path, output: Path, adapter: bool, dtype: torch.dtype | None) -> None:
    """Build the config's task with the checkpoint's weights, and export it in its own way if it has one."""
    # It spills beside the export, where there is room for a model: $TMPDIR may be in memory.
    task = trained_task(config, source, spill_to=output)
    members = members_of(task)
    with in_project(config):
        if isinstance(task, Pretrained) and (adapter or dtype) and type(task).export is Pretrained.export:
            if adapter and config.train.init_from:
                raise InputError(
                    f"The adapter fits the weights of {config.train.init_from}, and peft would load it onto those of "
                    "task.model. Export without --adapter, which merges it into the right ones."
                )
            task.export(output, adapter, dtype)
        elif adapter and isinstance(task, Pretrained):
            raise InputError(f"{type(task).__name__} has an export of its own, which takes no --adapter. Leave it out.")
        elif adapter:
            raise InputError(_NO_ADAPTER)
        elif members.export:
            task.to(dtype)
            members.export(output)
        else:
            weights = ((plain_name(name), value) for name, value in members.model.state_dict().items())
            save_weights(_cast(weights, dtype), output)


def _cast(weights: Iterable[tuple[str, Any]], dtype: torch.dtype | None) -> Iterator[tuple[str, Any]]:
    """Yield the weights one at a time, with the floating-point ones in `dtype` if that is given."""
    for name, value in weights:
        if dtype and isinstance(value, torch.Tensor) and value.is_floating_point():
            yield name, read_whole(value).to(dtype)
        else:
            yield name, value
