"""Merge the settings of accelerate and of a DeepSpeed JSON into the config.

Such a setting is adopted where the config is silent, and refused where the config differs.
"""

import math
from dataclasses import replace

from runner.config.external import accelerate
from runner.config.external.deepspeed import DeepSpeedJson, offload_device, read_json
from runner.config.external.setting import ACCUMULATION, OFFLOAD_SECTIONS, ExternalSetting
from runner.config.schema import Config
from runner.runtime.console import counted
from runner.runtime.errors import InputError

_UNSET = (None, "auto", "none", False)
_OFFLOADS_UNDER = {"optimizer": ("zero1", "zero2", "zero3"), "all": ("zero3",)}


def reconcile(config: Config, processes: int | None) -> Config:
    """Return the config with the external settings in it, and with no `auto` left in its strategy and precision.

    Args:
        config: A config that has been loaded.
        processes: The number of processes, or None ahead of a launch.
    """
    json = deepspeed_json(config)
    settings = accelerate.settings()
    if json:
        settings += json.external

    accumulation = None
    for setting in settings:
        if setting.key == ACCUMULATION:
            accumulation = setting  # it is adopted last, since it depends on the batch sizes
        else:
            config = _adopt(config, setting)
    if accumulation and processes:
        config = _adopt_accumulation(config, accumulation, max(1, processes // config.train.parallel.team_size))
    if json:
        _check_offload(config.train.offload, json)
        config = config.with_origin(config.origin.joined(json.origin))

    deepspeed_asked_by = None
    deepspeed_settings = None
    is_stage_zero = any(setting.key == "train.strategy" and setting.value == "ddp" for setting in settings)
    if not is_stage_zero:  # that stage needs no DeepSpeed
        if json:
            deepspeed_asked_by = json.source
            deepspeed_settings = json.rest
        elif accelerate.uses_deepspeed():
            deepspeed_asked_by = "accelerate"

    if processes:
        _check_process_count(config, processes)
    precision = config.train.precision
    if precision == "auto":
        precision = "fp32"
        config = config.with_origin(replace(config.origin, leaves_precision_open=True))
    return config.replacing(
        {
            "train.strategy": _strategy(config, deepspeed_asked_by),
            "train.precision": precision,
            "train.deepspeed": deepspeed_settings,
        }
    )


def _check_process_count(config: Config, processes: int) -> None:
    parallel = config.train.parallel
    if processes % parallel.least_processes:
        raise InputError(
            f"train.parallel ({parallel}) needs a multiple of {parallel.least_processes} processes, and the run has "
            f"{processes}. Start that many, or change it: a resume may. train.parallel=null turns it off."
        )


def deepspeed_json(config: Config) -> DeepSpeedJson | None:
    """Return the DeepSpeed JSON that the config has or that accelerate was given, if any."""
    from_config = config.train.deepspeed
    from_accelerate = accelerate.deepspeed_file()
    if from_config is not None and from_accelerate:
        raise InputError(
            f"The config has train.deepspeed, and accelerate was given {from_accelerate}. Drop one of them."
        )
    if from_accelerate:
        return read_json(from_accelerate)
    if from_config is not None:
        return read_json(from_config)
    return None


def _check_offload(offload: str, json: DeepSpeedJson) -> None:
    """Raise if the config asks to offload something that the JSON expressly keeps on the device."""
    if any(setting.key == "train.offload" for setting in json.external):
        return  # the choice is the JSON's own, or `_adopt` has found that it agrees
    for section in OFFLOAD_SECTIONS[offload]:
        if offload_device(json.rest, section, json.source) == "none":
            raise InputError(
                f"The config has train.offload={offload}, but {section} in {json.source} has the device none. "
                "Make them agree, or drop one."
            )


def _strategy(config: Config, deepspeed_asked_by: str | None) -> str:
    """Return the strategy that the run uses, and raise if another setting does not work under it."""
    strategy = config.train.strategy
    offload = config.train.offload
    if strategy == "auto":
        strategy = "zero2" if deepspeed_asked_by else "ddp"
    if deepspeed_asked_by and not strategy.startswith("zero"):
        raise InputError(
            f"The config has train.strategy={strategy}, but {deepspeed_asked_by} asks for DeepSpeed. Drop one of them."
        )
    if offload != "none" and strategy not in _OFFLOADS_UNDER[offload]:
        choices = " or ".join(_OFFLOADS_UNDER[offload])
        raise InputError(f"train.offload={offload} does not work under {strategy}. Set train.strategy to {choices}.")
    if config.train.parallel.least_processes > 1 and strategy.startswith("zero"):
        raise InputError(f"train.parallel does not work under {strategy}. Set train.strategy to ddp or fsdp.")
    if config.train.shard_size and strategy != "fsdp":
        raise InputError(f"train.shard_size is for fsdp, and the strategy is {strategy}. Set train.shard_size=null.")
    return strategy


def _adopt(config: Config, setting: ExternalSetting) -> Config:
    """Return the config with an external setting in it, or raise if the config has another value."""
    section, key = setting.key.split(".")
    current = getattr(getattr(config, section), key)
    if current in _UNSET:
        return config.replacing({setting.key: setting.value})
    # The config may be more specific: tf32 is a kind of fp32, and any mode of compiling is compiling.
    is_more_specific = (current == "tf32" and setting.value == "fp32") or setting.value is True
    if current == setting.value or is_more_specific:
        return config
    raise InputError(
        f"The config has {setting.key}={current}, but {setting.source} means {setting.value}. "
        "Make them agree, or drop one."
    )


def _adopt_accumulation(config: Config, setting: ExternalSetting, processes: int) -> Config:
    """Return the config with the micro-batch size that gives this accumulation, or raise if it has another."""
    batch_size = config.data.batch_size
    micro_batch_size = config.data.micro_batch_size
    if batch_size is None:
        return config
    if micro_batch_size is None:
        return config.replacing({"data.micro_batch_size": math.ceil(batch_size / processes / setting.value)})

    if micro_batch_size == "auto":
        raise InputError(f"data.micro_batch_size is auto, but {setting.source} is {setting.value}. Make both auto.")

    micro_batches = math.ceil(batch_size / micro_batch_size)
    accumulation = math.ceil(micro_batches / processes)
    if accumulation != setting.value:
        raise InputError(
            f"The config has data.batch_size={batch_size} and data.micro_batch_size={micro_batch_size}, which is "
            f"{counted(accumulation, 'micro-batch')} per step on {counted(processes, 'process')}, "
            f"but {setting.source} is {setting.value}. Set that to auto."
        )
    return config
