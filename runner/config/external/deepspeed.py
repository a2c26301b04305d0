"""Read a DeepSpeed JSON. What the config has keys for is taken out of it, and the rest goes to DeepSpeed."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.document import KeyPath, dotted, read_file
from runner.config.external.setting import ACCUMULATION, PRECISIONS, ExternalSetting, offload_settings, stage_setting
from runner.config.literals import Thousands, Word, unquoted
from runner.config.origin import Origin, Resolved
from runner.config.references import map_scalars, resolve_now, scalars
from runner.runtime.errors import InputError

# DeepSpeed's keys for the size of a batch, and ours.
_BATCH_KEYS = {
    "train_batch_size": "data.batch_size",
    "train_micro_batch_size_per_gpu": "data.micro_batch_size",
    "gradient_accumulation_steps": ACCUMULATION,
}
_DTYPES = PRECISIONS | {"half": "fp16"}


class DeepSpeedJson(NamedTuple):
    """A DeepSpeed JSON, split into what the config has keys for and the rest.

    Attributes:
        source: What messages call it: the file's path, or `train.deepspeed`.
        external: Its settings that the config has keys for.
        rest: What is left of it for DeepSpeed.
        unused_types: The types of its optimizer and scheduler, by the config section that takes their place.
        origin: Its file and references. Their keys are those that the rest has under `train.deepspeed`.
    """

    source: str
    external: list[ExternalSetting]
    rest: dict[str, Any]
    unused_types: dict[str, str]
    origin: Origin


def read_json(given: str | dict[str, Any]) -> DeepSpeedJson:
    """Read and split a DeepSpeed JSON. `given` is the file's path, or its content."""
    if isinstance(given, str):
        source = given
        content, origin = _read_file(given)
    else:
        source = "train.deepspeed"
        content = given
        origin = Origin()

    # Each `_take_` function removes its keys from `rest`.
    rest = map_scalars(lambda path, value: _as_meant(path, value, source), content)
    unused_types = _take_optimizer_and_scheduler(rest, source)
    external = _take_zero(rest, source)
    external += _take_precision(rest, source)
    external += _take_clipping(rest, source)
    external += _take_batch_sizes(rest, source)
    return DeepSpeedJson(source, external, rest, unused_types, origin)


def offload_device(settings: dict[str, Any], section: str, source: str) -> Any:
    """Return the device in one of ZeRO's two offload sections, or None if it names none."""
    zero = _section(settings, "zero_optimization", source)
    return _section(zero, section, source).get("device")


def _read_file(path: str) -> tuple[dict[str, Any], Origin]:
    document = read_file(Path(path), path)
    references = resolve_now(document)
    if not isinstance(document.data, dict):
        raise InputError(f"{path}: a DeepSpeed config is a JSON object.")
    resolved: dict[KeyPath, Resolved] = {}
    for key, value in scalars(document.data):
        if key in references:
            key_in_config = ("train", "deepspeed", *key)
            resolved[key_in_config] = Resolved.of(references[key], _as_meant(key, value, path))
    return document.data, Origin(tuple(document.files), resolved)


def _as_meant(path: KeyPath, value: Any, source: str) -> Any:
    """Return the flag or the number that a text spells. Much of DeepSpeed would take "false" for true."""
    key = str(path[-1])
    is_text_key = key.endswith(("name", "path", "dir", "file"))
    if isinstance(value, str) and value.strip() and not is_text_key:
        value = unquoted(value.strip())

    if isinstance(value, Word):
        return value.meaning
    if isinstance(value, Thousands):
        is_real_number = key == "gradient_clipping" or "optimizer" in path
        if not is_real_number:
            raise InputError(f"For {dotted(path)} in {source}, {value.advice}.")
        return float(value)
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    return value


def _take_optimizer_and_scheduler(settings: dict[str, Any], source: str) -> dict[str, str]:
    """Remove those two sections, and return the types that they name.

    With every parameter on auto, such a section leaves the choice to the trainer. Any other is refused.
    """
    types = {}
    for name, our_section in (("optimizer", "optimizer"), ("scheduler", "schedule")):
        section = _take_section(settings, name, source)
        parameters = _section(section, "params", source)
        kind = section.get("type", "auto")
        fixed_keys = [f"{name}.params.{key}" for key, value in parameters.items() if value != "auto"]
        if kind != "auto" and not parameters:
            fixed_keys.append(f"{name}.type")
        if fixed_keys:
            raise InputError(
                f"{source} sets {', '.join(fixed_keys)}. "
                f"Move it to the config's {our_section}, which all strategies share, and remove the section {name}."
            )
        if kind != "auto":
            types[our_section] = str(kind)
    return types


def _take_zero(settings: dict[str, Any], source: str) -> list[ExternalSetting]:
    """Remove the ZeRO stage, and return it with the offload setting. The offload sections stay for DeepSpeed."""
    stage = _section(settings, "zero_optimization", source).pop("stage", "auto")
    if stage not in ("auto", 0, 1, 2, 3):
        raise InputError(f"zero_optimization.stage in {source} cannot be {stage!r}. Give 0, 1, 2, 3 or auto.")
    found = []
    if stage != "auto":
        found.append(stage_setting(int(stage), f"zero_optimization.stage in {source}"))

    optimizer_device = offload_device(settings, "offload_optimizer", source)
    parameter_device = offload_device(settings, "offload_param", source)
    return found + offload_settings(optimizer_device, parameter_device, f"the offload device in {source}")


def _take_precision(settings: dict[str, Any], source: str) -> list[ExternalSetting]:
    found = []
    for name in (*PRECISIONS, "torch_autocast"):
        section = _take_section(settings, name, source)
        enabled = section.get("enabled", "auto")
        if enabled not in (True, False, "auto"):
            raise InputError(f"{name}.enabled in {source} cannot be {enabled!r}. Give true, false or auto.")
        if enabled in (False, "auto"):
            continue

        dtype = name
        if name == "torch_autocast":
            dtype = section.get("dtype") or "fp16"
        precision = _DTYPES.get(str(dtype).lower().removeprefix("torch."))
        if precision is None:
            raise InputError(f"{name}.dtype in {source} cannot be {dtype!r}. Give bfloat16 or float16.")
        found.append(ExternalSetting("train.precision", precision, f"{name} in {source}"))
    return found


def _take_clipping(settings: dict[str, Any], source: str) -> list[ExternalSetting]:
    norm = settings.pop("gradient_clipping", "auto")
    if norm == "auto":
        return []
    if not _is_number(norm) or not 0 <= norm < math.inf:
        raise InputError(f"gradient_clipping in {source} cannot be {norm!r}. Give a norm, or auto.")
    if norm == 0:  # DeepSpeed's way of saying that nothing is clipped
        norm = None
    return [ExternalSetting("train.clip_grad_norm", norm, f"gradient_clipping in {source}")]


def _take_batch_sizes(settings: dict[str, Any], source: str) -> list[ExternalSetting]:
    found = []
    for their_key, our_key in _BATCH_KEYS.items():
        count = settings.pop(their_key, "auto")
        if count == "auto":
            continue
        if not (_is_number(count) and count >= 1 and count % 1 == 0):
            raise InputError(f"{their_key} in {source} cannot be {count!r}. Give a count, or auto.")
        found.append(ExternalSetting(our_key, int(count), f"{their_key} in {source}"))
    return found


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # `isinstance` would take a flag for an int


def _section(settings: dict[str, Any], name: str, source: str) -> dict[str, Any]:
    """Return the section of this name, or an empty one if there is none."""
    section = settings.get(name) or {}
    if not isinstance(section, dict):
        raise InputError(f"{name} in {source} cannot be {section!r}. Give a section of keys.")
    return section


def _take_section(settings: dict[str, Any], name: str, source: str) -> dict[str, Any]:
    section = _section(settings, name, source)
    settings.pop(name, None)
    return section
