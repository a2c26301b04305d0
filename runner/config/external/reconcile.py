"""Settings from outside are honoured where the config is silent, and refused where it differs."""

import math

from runner.config.external import accelerate
from runner.config.external.deepspeed import DeepSpeedJson, offload_device, read_json
from runner.config.external.setting import ACCUMULATION, OFFLOAD_SECTIONS, ExternalSetting
from runner.config.schema import Config
from runner.runtime.console import counted
from runner.runtime.errors import InputError

_UNSET = (None, "auto", "none", False)
_OFFLOADS_UNDER = {"optimizer": ("zero1", "zero2", "zero3"), "all": ("zero3",)}


def reconcile(config: Config, processes: int | None) -> Config:
    """The config with no `auto` left in its strategy and precision. `processes` is None ahead of a launch."""
    json = deepspeed_json(config)
    external = accelerate.settings() + (json.external if json else [])
    for each in external:
        if each.key != ACCUMULATION:
            config = _adopt(config, each)
    if processes and (accumulation := [each for each in external if each.key == ACCUMULATION]):
        config = _adopt_accumulation(config, accumulation[-1], processes)
    if json:
        _check_offload(config.train.offload, json)
        config = config.with_origin(config.origin.joined(json.origin))

    asked_by = json.source if json else "accelerate" if accelerate.uses_deepspeed() else None
    if any(each[:2] == ("train.strategy", "ddp") for each in external):  # stage 0, which needs no DeepSpeed
        json = asked_by = None
    return config.replacing(
        {
            "train.strategy": _strategy(config, asked_by),
            "train.precision": "fp32" if config.train.precision == "auto" else config.train.precision,
            "train.deepspeed": json.rest if json else None,
        }
    )


def deepspeed_json(config: Config) -> DeepSpeedJson | None:
    """The one that the config names, or that accelerate was given."""
    own, file = config.train.deepspeed, accelerate.deepspeed_file()
    if own is not None and file:
        raise InputError(f"The config has train.deepspeed, and accelerate was given {file}. Drop one of them.")
    given = file or own
    return None if given is None else read_json(given)


def _check_offload(offload: str, json: DeepSpeedJson) -> None:
    if any(each.key == "train.offload" for each in json.external):  # the choice is the JSON's own, or agrees with it
        return
    for section in OFFLOAD_SECTIONS[offload]:
        if offload_device(json.rest, section, json.source) == "none":
            raise InputError(
                f"The config has train.offload={offload}, but {section} in {json.source} has the device none. "
                "Make them agree, or drop one."
            )


def _strategy(config: Config, deepspeed_asked_by: str | None) -> str:
    strategy, offload = config.train.strategy, config.train.offload
    if strategy == "auto":
        strategy = "zero2" if deepspeed_asked_by else "ddp"
    if deepspeed_asked_by and not strategy.startswith("zero"):
        raise InputError(
            f"The config has train.strategy={strategy}, but {deepspeed_asked_by} asks for DeepSpeed. Drop one of them."
        )
    if offload != "none" and strategy not in _OFFLOADS_UNDER[offload]:
        choices = " or ".join(_OFFLOADS_UNDER[offload])
        raise InputError(f"train.offload={offload} does not work under {strategy}. Set train.strategy to {choices}.")
    if config.train.shard_size and strategy != "fsdp":
        raise InputError(f"train.shard_size is for fsdp, and the strategy is {strategy}. Set train.shard_size=null.")
    return strategy


def _adopt(config: Config, external: ExternalSetting) -> Config:
    section, key = external.key.split(".")
    current = getattr(getattr(config, section), key)
    if current in _UNSET:
        return config.replacing({external.key: external.value})
    if current == external.value or (current, external.value) == ("tf32", "fp32") or external.value is True:
        return config
    raise InputError(
        f"The config has {external.key}={current}, but {external.source} means {external.value}. "
        "Make them agree, or drop one."
    )


def _adopt_accumulation(config: Config, external: ExternalSetting, processes: int) -> Config:
    batch_size, micro_batch_size = config.data.batch_size, config.data.micro_batch_size
    if batch_size is None:
        return config
    if micro_batch_size is None:
        return config.replacing({"data.micro_batch_size": math.ceil(batch_size / processes / external.value)})
    if (ours := math.ceil(math.ceil(batch_size / micro_batch_size) / processes)) != external.value:
        raise InputError(
            f"The config has data.batch_size={batch_size} and data.micro_batch_size={micro_batch_size}, which is "
            f"{counted(ours, 'micro-batch')} per step on {counted(processes, 'process')}, but {external.source} is "
            f"{external.value}. Set that to auto."
        )
    return config
