"""Finds, before a job waits in a queue, the mistakes that a launch would find only by building the run.

`check` and `submit` run it on a login node. It calls none of the user's code, allocates no weights, and reads no data.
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
from runner.hf import CausalLM, Chat, Pairs
from runner.optim.check import check_patterns, optimizer_sections, trial_optimizer
from runner.runtime import own_files
from runner.runtime.errors import InputError, suggest
from runner.runtime.hub import library
from runner.runtime.run_folder import RunFolder
from runner.setup.check import check_code, check_deepspeed
from runner.tools.plan.layouts import OneOfMany, fake_processes, splits_of
from runner.trainer.stages import Stages

_ONLY_BUILD_MODULES = ("torch.nn.", "runner.tasks.", "runner.recipes.")  # other targets may download, or read files
_IMPORT_THEIR_LAYERS_LATE = ("runner.hf.", "transformers.")
_OF_THE_TASK = ("model", "lora", "tokenizer", "generate")  # a `CausalLM`'s other arguments are its model's
# A line of slurm.setup that makes no file.
_ONLY_SETS_VARIABLES = re.compile(r"(module|ml|export|conda activate|(source|\.) \S*activate)\b[^;&|\n]*")


class Preflight:
    """Checks configs. What the configs of a sweep have in common is checked once.

    Args:
        warn: Is told of what may be a mistake.
    """

    def __init__(self, warn: Callable[[str], object]) -> None:
        self._warn = warn
        self._results: dict[str, list[Any]] = {}  # of `_once`

    def check(self, config: Config) -> Problems:
        """Return the config's mistakes."""
        problems = [*urls(config), *check_code(config)]
        with in_project(config):
            keys_at_fault = {key for key, _ in problems}
            for key, text in self._check_start(config):
                if key not in keys_at_fault:
                    problems.append((key, text))
            datasets = (config.data.train, config.data.val, config.data.test)
            problems += self._once(self._check_files, config, depends_on=datasets)
            deepspeed_inputs = (config.train, config.optimizer.name, config.schedule.name)
            problems += self._once(self._check_deepspeed, config, depends_on=deepspeed_inputs)

            least, most = job_processes(config)
            # With one process, the config may be meant for `lockstep run --processes N`.
            is_count_known = least > 1 and least == most
            try:
                config = reconcile(config, least if is_count_known else None)
            except InputError as error:
                problems.append((("train", "deepspeed"), str(error)))
                return iter(problems)

            if not any(key[0] == "task" for key, _ in problems):
                problems += self._check_task(config)
        return iter(problems)

    def _once(self, function: Callable[[Config], Iterable[Any]], config: Config, depends_on: object) -> list[Any]:
        """Return what `function` finds in a config. It is called once for each value of `depends_on`."""
        key = repr((function.__name__, config.work_dir, depends_on))
        if key not in self._results:
            self._results[key] = list(function(config))
        return self._results[key]

    def _check_deepspeed(self, config: Config) -> Problems:
        with redirect_stdout(sys.stderr):  # stdout is for the config or the script
            problems = list(check_deepspeed(config, self._warn))
        return iter(problems)

    # Paths

    def _check_start(self, config: Config) -> list[tuple[KeyPath, str]]:
        """Check the run folder, and unless it has a checkpoint, what the run is to start from."""
        folder = RunFolder(run_dir_of(config))
        try:
            own_files.check_own(folder)
        except InputError as error:
            return [(("run_dir",), str(error))]
        if folder.checkpoint_steps():
            return []
        return self._once(self._check_source, config, depends_on=(config.train.resume, config.train.init_from))

    def _check_source(self, config: Config) -> Problems:
        """Check the checkpoint or the weights that a new run starts from."""
        train = config.train
        if train.resume.lower() not in ("auto", "never"):
            yield from self._check_path(config, ("train", "resume"), train.resume, _open_checkpoint)
        elif train.init_from:
            yield from self._check_path(config, ("train", "init_from"), train.init_from, _open_weights)

    def _check_files(self, config: Config) -> Problems:
        """Check that the files of the built-in datasets are there."""
        datasets = config.data.model_dump(include={"train", "val", "test"})
        for key, node in _targets(datasets, ("data",)):
            with suppress(InputError, TypeError):  # `check_code` reports a wrong target or argument
                target = locate(node["_target_"])
                if target in (Records, Text, TokenFile, Chat, Pairs):
                    call = inspect.signature(target).bind(*node.get("_args_", ()), **arguments_of(node))
                    call.apply_defaults()
                    yield from self._check_dataset(config, (*key, "path"), call.arguments)

    def _check_dataset(self, config: Config, key: KeyPath, arguments: dict[str, Any]) -> Problems:
        paths = arguments["path"]
        if not isinstance(paths, list):
            paths = [paths]
        if not paths or not all(isinstance(path, str) for path in paths):  # a target makes them
            return
        missing = [path for path in paths if not os.path.exists(path)]  # noqa: PTH110
        suspect = missing[0] if missing else paths[0]
        yield from self._check_path(config, key, suspect, lambda _: list_files(paths, arguments["pattern"] or "**/*"))

    def _check_path(self, config: Config, key: KeyPath, text: str, read: Callable[[Path], object]) -> Problems:
        """Try to `read` a path. A failure is only a warning if the job may yet find something there."""
        path = Path(text).absolute()
        try:
            read(path)
        except OSError as error:
            cause = f"{path}: {error.strerror}. Give another path."
        except InputError as error:
            cause = str(error)
        else:
            return
        excuse = _how_it_may_appear(config, path)
        if excuse:
            self._warn(f"{dotted(key)}: {cause} Or leave it, if {excuse}.")
        else:
            yield key, f"{dotted(key)}: {cause}"

    # The task and the strategy

    def _check_task(self, config: Config) -> Problems:
        train = config.train
        sections = optimizer_sections(config).values()
        patterns = [section.model_dump(include={"no_decay", "groups", "layer_rates", "params"}) for section in sections]
        module_inputs = (config.task, train.activation_checkpointing, train.freeze, patterns)
        yield from self._once(self._check_modules, config, depends_on=module_inputs)

        optimizers = [(section.name, section.target, sorted(section.arguments)) for section in sections]
        layout = (
            train.strategy,
            train.compile,
            train.sync_batchnorm,
            train.device,
            train.exact,
            train.offload,
            train.shard_size,
            train.parallel,
            train.precision,
        )
        refused = self._once(self._check_strategy, config, depends_on=(config.task, layout, optimizers))
        yield from refused
        if train.parallel.least_processes > 1 and not refused:
            yield from self._once(self._check_split, config, depends_on=(config.task, train.parallel))

    def _check_split(self, config: Config) -> Problems:
        """Have the task split itself as `train.parallel` says, if it can be built here."""
        task = self._meta_task(config) or _language_model_on_meta(config)
        if task is None:
            self._warn("Whether train.parallel suits the task shows only at a launch, or in `lockstep plan`.")
            return
        processes = config.train.parallel.least_processes
        try:
            with fake_processes(processes):
                splits_of(task, OneOfMany(processes, config.train.parallel))
        except InputError as error:
            yield ("train", "parallel"), str(error)

    def _check_modules(self, config: Config) -> Problems:
        """Check the settings that name the task's parameters or the classes of its modules."""
        # SyncBatchNorm layers are made only at launch.
        class_names = [name for name in config.train.activation_checkpointing if name != "SyncBatchNorm"]
        task = self._meta_task(config)
        if task is None:
            self._warn_of_unknown_classes(config, class_names)
            return
        yield from check_patterns(task, config)
        try:
            Stages(task, config.train.freeze).close()
        except InputError as error:
            yield ("train", "freeze"), str(error)
        try:
            checkpoint_activations(task, class_names, ReplacedForwards())
        except InputError as error:
            yield ("train", "activation_checkpointing"), str(error)

    def _warn_of_unknown_classes(self, config: Config, class_names: list[str]) -> None:
        """Warn of names that no imported module class has, for a task that cannot be built here."""
        if any(name.startswith(_IMPORT_THEIR_LAYERS_LATE) for name in _target_names(config.task)):
            return
        known = set(_class_names(nn.Module))
        for name in class_names:
            if name not in known:
                self._warn(
                    f"train.activation_checkpointing: the task's imports define no {name}, so unless its constructor "
                    f"brings one, the run will be refused. {suggest(name, known)}"
                )

    def _check_strategy(self, config: Config) -> Problems:
        """Return the reasons for which the strategy would refuse the task or its optimizers."""
        task = self._meta_task(config)
        optimizers = {name: trial_optimizer(section) for name, section in optimizer_sections(config).items()}
        if task is None:
            task = _stand_in(config)
        processes, _ = job_processes(config)
        return refusals(task, optimizers, config.train, processes, _job_device(config))

    def _meta_task(self, config: Config) -> nn.Module | None:
        """Return the task without its weights, or None unless building it is known to be harmless."""
        built = self._once(_build_on_meta, config, depends_on=config.task)
        return built[0] if built else None


def _job_device(config: Config) -> torch.device:
    """Return the type of device that the job would train on."""
    slurm = config.slurm
    options_ask_for_gpus = any(option.startswith(("--gpus", "--gres")) for option in slurm.sbatch_options)
    if (slurm.gpus_per_node or options_ask_for_gpus) and config.train.device != "cpu":
        return torch.device("cuda")
    return torch.device("cpu")


def _build_on_meta(config: Config) -> list[nn.Module]:
    """Return a list that holds the task, built on the meta device, or is empty if that is unsafe or fails."""
    if not all(name.startswith(_ONLY_BUILD_MODULES) for name in _target_names(config.task)):
        return []
    with suppress(Exception), torch.device("meta"):  # not all that works on a real device works there
        task = build(config.task)
        if isinstance(task, nn.Module):
            return [task]
    return []


def _language_model_on_meta(config: Config) -> nn.Module | None:
    """Return the task without its weights, if it is a `CausalLM` whose model's config is on this machine."""
    node = config.task or {}
    if locate(node["_target_"]) is not CausalLM or not isinstance(node.get("model"), str):
        return None
    with suppress(Exception), torch.device("meta"):
        transformers = library("transformers")
        options = {key: value for key, value in arguments_of(node).items() if key not in _OF_THE_TASK}
        settings = transformers.AutoConfig.from_pretrained(node["model"], **options | {"local_files_only": True})
        return CausalLM(transformers.AutoModelForCausalLM.from_config(settings), node.get("lora"))
    return None


def _stand_in(config: Config) -> nn.Module:
    """Return a module with no weights, and with those methods of the task's class that a strategy may refuse."""
    target = locate((config.task or {})["_target_"])
    methods = {}
    if isinstance(target, type):
        for name in ("forward", "update", "global_loss", "parallelize"):
            methods[name] = inspect.getattr_static(target, name, None)
    else:  # what the function returns may have one
        methods["parallelize"] = lambda self, mesh: None
    stand_in_class: type[nn.Module] = type("StandIn", (nn.Module,), methods)
    return stand_in_class()


def _targets(node: Any, key: KeyPath = ()) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Yield each mapping with a `_target_` in a part of a config, with its key."""
    if isinstance(node, dict):
        if "_target_" in node:
            yield key, node
        for name, item in node.items():
            yield from _targets(item, (*key, name))
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _targets(item, (*key, index))


def _target_names(node: Any) -> list[str]:
    return [str(target_node["_target_"]) for _, target_node in _targets(node)]


def _class_names(base: type[nn.Module]) -> Iterator[str]:
    """Yield the name of a class, and those of all its subclasses that have been imported."""
    yield base.__name__
    for subclass in base.__subclasses__():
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
    """Raise unless `path` is a checkpoint, a run folder that has one, or weight files."""
    if (path / MANIFEST).exists():
        _open_checkpoint(path)
    elif not RunFolder(path).checkpoint_steps():
        open_weight_files(path)


def _how_it_may_appear(config: Config, path: Path) -> str | None:
    """Return how the job could find at `path` what is not there yet, or None if it could not."""
    slurm = config.slurm
    if any(option.startswith("--dep") for option in slurm.sbatch_options):  # sbatch takes abbreviations
        return "the job that this one depends on makes it"
    if not all(_ONLY_SETS_VARIABLES.fullmatch(line.strip()) for line in slurm.setup):
        return "slurm.setup makes it"
    if path.is_relative_to(Path.cwd()):
        return None
    if slurm.srun_options or not _is_on_mounted_disk(path):  # srun's options may start a container
        return "it is on a disk that only the job has mounted"
    return None


def _is_on_mounted_disk(path: Path) -> bool:
    """Return whether the nearest existing folder on a path has anything in it, as an unused mount point has not."""
    nearest = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))  # noqa: PTH112
    if nearest == nearest.parent:  # the root
        return False
    try:
        return any(nearest.iterdir())
    except OSError:
        return False
