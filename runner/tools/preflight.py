"""What `check` and `submit` find before a job waits in a queue, and a launch would find only by building the run.

This runs on a login node. It calls none of the user's code, allocates no weights, and reads no data.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.manifest import MANIFEST, Damaged
from runner.checkpoint.weight_files import open_weight_files
from runner.config.document import KeyPath, Problems, dotted
from runner.config.external.reconcile import reconcile
from runner.config.load import run_dir_of
from runner.config.problems import job_processes, urls
from runner.config.schema import Config
from runner.config.targets import arguments_of, build, in_project, locate
from runner.datasets import Records, Text, TokenFile
from runner.datasets.files import list_files
from runner.distributed.model.blocks import ReplacedForwards, checkpoint_activations
from runner.distributed.refusals import refusals
from runner.hf import Chat
from runner.optim.check import check_patterns, optimizer_sections, trial_optimizer
from runner.runtime import own_files
from runner.runtime.errors import InputError, suggest
from runner.runtime.run_folder import RunFolder
from runner.setup.check import check_code, check_deepspeed
from runner.trainer.stages import Stages

_ONLY_BUILD_MODULES = ("torch.nn.", "runner.tasks.", "runner.recipes.")  # other targets may download, or read files
_IMPORT_THEIR_LAYERS_LATE = ("runner.hf.", "transformers.")
_ONLY_SETS_VARIABLES = re.compile(r"(module|ml|export|conda activate|(source|\.) \S*activate)\b[^;&|\n]*")


class Preflight:
    """Checks configs. What the configs of a sweep have in common is checked once.

    Args:
        warn: Is told of what may be a mistake.
    """

    def __init__(self, warn: Callable[[str], object]) -> None:
        self._warn = warn
        self._known: dict[str, list[Any]] = {}

    def check(self, config: Config) -> Problems:
        """The config's mistakes."""
        found = [*urls(config), *check_code(config)]
        with in_project(config):
            found += [each for each in self._check_start(config) if each[0] not in dict(found)]
            found += self._once(self._check_files, config, config.data.train, config.data.val, config.data.test)
            found += self._once(
                self._check_deepspeed, config, config.train, config.optimizer.name, config.schedule.name
            )
            processes, most = job_processes(config)
            try:
                # With one process, the config may be meant for `lockstep run --processes N`.
                config = reconcile(config, processes if 1 < processes == most else None)
            except InputError as error:
                return iter([*found, (("train", "deepspeed"), str(error))])
            if not any(path[0] == "task" for path, _ in found):
                found += self._check_task(config)
        return iter(found)

    def _once(self, function: Callable[[Config], Iterable[Any]], config: Config, *inputs: object) -> list[Any]:
        """What `function` finds, which depends only on these `inputs` of the config."""
        key = repr((function.__name__, config.work_dir, inputs))
        if key not in self._known:
            self._known[key] = list(function(config))
        return self._known[key]

    def _check_deepspeed(self, config: Config) -> Problems:
        with redirect_stdout(sys.stderr):  # stdout is for the config or the script
            return iter(list(check_deepspeed(config, self._warn)))

    # Paths

    def _check_start(self, config: Config) -> list[tuple[KeyPath, str]]:
        folder = RunFolder(run_dir_of(config))
        try:
            own_files.check_own(folder)
        except InputError as error:
            return [(("run_dir",), str(error))]
        if folder.checkpoint_steps():
            return []
        return self._once(self._check_source, config, config.train.resume, config.train.init_from)

    def _check_source(self, config: Config) -> Problems:
        resume, init_from = config.train.resume, config.train.init_from
        if resume.lower() not in ("auto", "never"):
            yield from self._check_path(config, ("train", "resume"), resume, _open_checkpoint)
        elif init_from:
            yield from self._check_path(config, ("train", "init_from"), init_from, _open_weights)

    def _check_files(self, config: Config) -> Problems:
        for key, node in _targets(config.data.model_dump(include={"train", "val", "test"}), ("data",)):
            with suppress(InputError, TypeError):  # `check_code` reports a wrong target or argument
                kind = locate(node["_target_"])
                if kind in (Records, Text, TokenFile, Chat):
                    call = inspect.signature(kind).bind(*node.get("_args_", ()), **arguments_of(node))
                    call.apply_defaults()
                    yield from self._check_dataset(config, (*key, "path"), call.arguments)

    def _check_dataset(self, config: Config, key: KeyPath, arguments: dict[str, Any]) -> Problems:
        paths = arguments["path"] if isinstance(arguments["path"], list) else [arguments["path"]]
        if paths and all(isinstance(each, str) for each in paths):  # else a target makes them
            first = next((each for each in paths if not os.path.exists(each)), paths[0])  # noqa: PTH110
            yield from self._check_path(config, key, first, lambda _: list_files(paths, arguments["pattern"] or "**/*"))

    def _check_path(self, config: Config, key: KeyPath, text: str, read: Callable[[Path], object]) -> Problems:
        path = Path(text).absolute()
        try:
            read(path)
        except (InputError, OSError) as error:
            cause = f"{path}: {error.strerror}. Give another path." if isinstance(error, OSError) else error
            if excuse := _may_appear(config, path):
                self._warn(f"{dotted(key)}: {cause} Or leave it, if {excuse}.")
            else:
                yield key, f"{dotted(key)}: {cause}"

    # The task and the strategy

    def _check_task(self, config: Config) -> Problems:
        train, sections = config.train, optimizer_sections(config)
        patterns = [
            each.model_dump(include={"no_decay", "groups", "layer_rates", "params"}) for each in sections.values()
        ]
        yield from self._once(
            self._check_modules, config, config.task, train.activation_checkpointing, train.freeze, patterns
        )
        kinds = [(each.name, each.target, sorted(each.arguments)) for each in sections.values()]
        layout = (
            train.strategy,
            train.compile,
            train.sync_batchnorm,
            train.device,
            train.exact,
            train.offload,
            train.shard_size,
        )
        yield from self._once(self._check_strategy, config, config.task, layout, kinds)

    def _check_modules(self, config: Config) -> Problems:
        key = ("train", "activation_checkpointing")
        names = [name for name in config.train.activation_checkpointing if name != "SyncBatchNorm"]  # made at launch
        if (task := self._meta_task(config)) is not None:
            yield from check_patterns(task, config)
            try:
                Stages(task, config.train.freeze).close()
            except InputError as error:
                yield ("train", "freeze"), str(error)
            try:
                checkpoint_activations(task, names, ReplacedForwards())
            except InputError as error:
                yield key, str(error)
        elif not any(str(node["_target_"]).startswith(_IMPORT_THEIR_LAYERS_LATE) for _, node in _targets(config.task)):
            known = set(_class_names(nn.Module))
            for name in names:
                if name not in known:
                    self._warn(
                        f"{dotted(key)}: the task's imports define no {name}, so unless its constructor brings one, "
                        f"the run will be refused. {suggest(name, known)}"
                    )

    def _check_strategy(self, config: Config) -> Problems:
        train, sections = config.train, optimizer_sections(config)
        task = self._meta_task(config)
        optimizers = {name: trial_optimizer(section) for name, section in sections.items()}
        # GPUs may also be asked for in sbatch_options.
        has_gpus = config.slurm.gpus_per_node or any(
            re.match("--(gpus|gres)", each) for each in config.slurm.sbatch_options
        )
        device = torch.device("cuda" if has_gpus and train.device != "cpu" else "cpu")
        return refusals(
            _stand_in(config) if task is None else task, optimizers, train, job_processes(config)[0], device
        )

    def _meta_task(self, config: Config) -> nn.Module | None:
        """The task without its weights, where building it is known to be harmless."""
        return next(iter(self._once(_build_on_meta, config, config.task)), None)


def _build_on_meta(config: Config) -> list[nn.Module]:
    task = None
    if all(str(node["_target_"]).startswith(_ONLY_BUILD_MODULES) for _, node in _targets(config.task)):
        with suppress(Exception), torch.device("meta"):  # not all that works on a real device works there
            task = build(config.task)
    return [task] if isinstance(task, nn.Module) else []


def _stand_in(config: Config) -> nn.Module:
    """A module with no weights, and with those methods of the task's class that a strategy may refuse."""
    kind = locate((config.task or {})["_target_"])
    names = ("forward", "update", "global_loss") if isinstance(kind, type) else ()
    methods = {name: inspect.getattr_static(kind, name, None) for name in names}
    return type("StandIn", (nn.Module,), methods)()  # type: ignore[no-any-return]


def _targets(node: Any, key: KeyPath = ()) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    if isinstance(node, dict) and "_target_" in node:
        yield key, node
    if isinstance(node, dict | list):
        for part, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _targets(item, (*key, part))


def _class_names(kind: type[nn.Module]) -> Iterator[str]:
    yield kind.__name__
    for subclass in kind.__subclasses__():
        yield from _class_names(subclass)


def _open_checkpoint(path: Path) -> None:
    """Read the manifest and the files' headers. The checksums would take minutes for a large model."""
    if not path.is_dir():
        raise InputError(f"There is no checkpoint at {path}. Give a folder such as runs/gpt/checkpoints/step-00000100.")
    try:
        Checkpoint(path)
    except (Damaged, SafetensorError, FileNotFoundError, ValueError) as error:
        raise InputError(f"{path} is not a whole checkpoint: {error}. Choose another.") from None


def _open_weights(path: Path) -> None:
    if (path / MANIFEST).exists():
        _open_checkpoint(path)
    elif not RunFolder(path).checkpoint_steps():
        open_weight_files(path)


def _may_appear(config: Config, path: Path) -> str | None:
    """How the job could find at `path` what is not there now."""
    slurm = config.slurm
    if any(option.startswith("--dep") for option in slurm.sbatch_options):  # sbatch takes abbreviations
        return "the job that this one depends on makes it"
    if not all(_ONLY_SETS_VARIABLES.fullmatch(line.strip()) for line in slurm.setup):
        return "slurm.setup makes it"
    if not path.is_relative_to(Path.cwd()):
        nearest = next(each for each in (path, *path.parents) if os.path.isdir(each))  # noqa: PTH112
        with suppress(OSError):
            if not (slurm.srun_options or nearest == nearest.parent) and any(nearest.iterdir()):
                return None
        return "it is on a disk that only the job has mounted"
    return None
