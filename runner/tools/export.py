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
from runner.hf.tasks import Pretrained
from runner.runtime import console, own_files
from runner.runtime.errors import InputError, suggest
from runner.runtime.run_folder import RunFolder
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of
from runner.tools.trained import trained_task

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES |= {str(each).removeprefix("torch."): each for each in _DTYPES.values()}
_NO_ADAPTER = "--adapter is for a task of runner.hf with lora, in the run's config. Leave it out."


def export(
    run_dir: Path, checkpoint: str, output: Path | None, adapter: bool = False, dtype: str | None = None
) -> Path:
    """Write the model of a run's `checkpoint`, and return the folder that it is in."""
    if dtype and dtype.lower() not in _DTYPES:
        raise InputError(f"--dtype cannot be {dtype}. {suggest(dtype, _DTYPES)}")
    folder, kind = RunFolder.existing(run_dir), _DTYPES[dtype.lower()] if dtype else None
    output = (output or folder.path / "export").absolute()
    if output.resolve() == folder.path.resolve() or output.is_file() or RunFolder(output).is_run():
        raise InputError(f"The export cannot go to {output}. Give a folder of its own.")
    config = load_run_config(folder.config)
    source = choose_or_fetch(folder, checkpoint)
    console.say(f"Exporting {source.name}.")
    # Earlier releases listed nothing, and their exports went here.
    is_unlisted = output == folder.path / "export" and not own_files.is_listed(output)
    trusted = is_unlisted and _is_from_earlier_release(source)
    with own_files.publishing(output, own_files.owner_of(output, folder), trusted) as staging:
        _write(config, source, staging, adapter, kind)
    return output


def _is_from_earlier_release(checkpoint: Path) -> bool:
    """Whether a checkpoint is from before Lockstep listed the files of its exports."""
    return "provenance" not in Checkpoint(checkpoint)["about"]


def _write(config: Config, source: Path, output: Path, adapter: bool, dtype: torch.dtype | None) -> None:
    if config.task is None:  # it was handed to `fit`, so there are only the tensors to go by
        if adapter:
            raise InputError(_NO_ADAPTER)
        whole = under_every_key(Checkpoint(source))
        save_weights(_cast((within(whole, "model.") or whole).items(), dtype), output)
        return
    # Beside the export, where there is room for a model: $TMPDIR may be in memory.
    task = trained_task(config, source, spill_to=output)
    members = members_of(task)
    with in_project(config):
        if isinstance(task, Pretrained) and (adapter or dtype) and type(task).export is Pretrained.export:
            if adapter and config.train.init_from:
                console.warn(f"The adapter fits the weights of {config.train.init_from}, and not those of task.model.")
            task.export(output, adapter, dtype)
        elif adapter:
            raise InputError(_NO_ADAPTER)
        elif members.export:
            task.to(dtype)
            members.export(output)
        else:
            weights = ((plain_name(name), value) for name, value in members.model.state_dict().items())
            save_weights(_cast(weights, dtype), output)


def _cast(weights: Iterable[tuple[str, Any]], dtype: torch.dtype | None) -> Iterator[tuple[str, Any]]:
    for name, value in weights:
        is_cast = dtype and isinstance(value, torch.Tensor) and value.is_floating_point()
        yield name, read_whole(value).to(dtype) if is_cast else value
