"""A DeepSpeed JSON: what the config has keys for is taken out of it, and the rest goes to DeepSpeed."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.document import KeyPath, Thousands, Word, dotted, read_file, unquoted
from runner.config.external.setting import (
    ACCUMULATION,
    OFFLOAD_SECTIONS,
    PRECISIONS,
    ExternalSetting,
    offload_settings,
    stage_setting,
)
from runner.config.origin import Origin, Resolved
from runner.config.references import map_scalars, resolve_now, scalars
from runner.runtime.errors import InputError

_OURS = {
    "gradient_clipping": "train.clip_grad_norm",
    "train_batch_size": "data.batch_size",
    "train_micro_batch_size_per_gpu": "data.micro_batch_size",
    "gradient_accumulation_steps": ACCUMULATION,
}
_DTYPES = PRECISIONS | {"half": "fp16"}


class DeepSpeedJson(NamedTuple):
    """A DeepSpeed JSON, split into what the config has keys for and the rest."""

    source: str
    external: list[ExternalSetting]
    rest: dict[str, Any]
    unused_types: dict[str, str]  # of its optimizer and scheduler, by the config section that takes their place
    origin: Origin  # of the rest, as train.deepspeed


def read_json(given: str | dict[str, Any]) -> DeepSpeedJson:
    """`given` is the file's path, or its content."""
    if isinstance(given, str):
        source = given
        content, origin = _read(given)
    else:
        source = "train.deepspeed"
        content, origin = given, Origin()
    rest = map_scalars(lambda path, value: _as_meant(path, value, source), content)
    unused_types = _take_optimizer_and_scheduler(rest, source)
    external = [*_take_zero(rest, source), *_take_precision(rest, source)]
    for theirs, ours in _OURS.items():
        value = rest.pop(theirs, "auto")
        if value == "auto":
            continue
        is_clip = theirs == "gradient_clipping"  # where 0 means none
        if type(value) not in (int, float) or not (0 <= value < math.inf if is_clip else value >= 1 and value % 1 == 0):
            raise InputError(
                f"{theirs} in {source} cannot be {value!r}. Give a {'norm' if is_clip else 'count'}, or auto."
            )
        external.append(ExternalSetting(ours, (value or None) if is_clip else int(value), f"{theirs} in {source}"))
    return DeepSpeedJson(source, external, rest, unused_types, origin)


def offload_device(settings: dict[str, Any], section: str, source: str) -> Any:
    """The device in one of ZeRO's two offload sections."""
    return _section(_section(settings, "zero_optimization", source), section, source).get("device")


def _read(path: str) -> tuple[dict[str, Any], Origin]:
    document = read_file(Path(path), path)
    references = resolve_now(document)
    if not isinstance(document.data, dict):
        raise InputError(f"{path}: a DeepSpeed config is a JSON object.")
    resolved = {
        ("train", "deepspeed", *key): Resolved.of(references[key], _as_meant(key, value, path))
        for key, value in scalars(document.data)
        if key in references
    }
    return document.data, Origin(tuple(document.files), resolved)


def _as_meant(path: KeyPath, value: Any, source: str) -> Any:
    """Read a flag or a number that was typed as text. Much of DeepSpeed would take "false" for true."""
    key = str(path[-1])
    if isinstance(value, str) and value.strip() and not key.endswith(("name", "path", "dir", "file")):
        value = unquoted(value.strip())
    if isinstance(value, Word):
        return value.meaning
    if isinstance(value, Thousands):
        if key != "gradient_clipping" and "optimizer" not in path:
            raise InputError(f"For {dotted(path)} in {source}, {value.advice}.")
        return float(value)
    return "auto" if isinstance(value, str) and value.lower() == "auto" else value


def _take_optimizer_and_scheduler(settings: dict[str, Any], source: str) -> dict[str, str]:
    """With every parameter on auto, such a section leaves the choice to the trainer."""
    types = {}
    for name, ours in (("optimizer", "optimizer"), ("scheduler", "schedule")):
        section = _section(settings, name, source)
        settings.pop(name, None)
        parameters, kind = _section(section, "params", source), section.get("type", "auto")
        fixed = [f"{name}.params.{key}" for key, value in parameters.items() if value != "auto"]
        if fixed or (kind != "auto" and not parameters):
            raise InputError(
                f"{source} sets {', '.join(fixed) or f'{name}.type'}. "
                f"Move it to the config's {ours}, which all strategies share, and remove the section {name}."
            )
        if kind != "auto":
            types[ours] = str(kind)
    return types


def _take_zero(settings: dict[str, Any], source: str) -> list[ExternalSetting]:
    zero = _section(settings, "zero_optimization", source)
    stage = zero.pop("stage", "auto")
    if stage not in ("auto", 0, 1, 2, 3):
        raise InputError(f"zero_optimization.stage in {source} cannot be {stage!r}. Give 0, 1, 2, 3 or auto.")
    external = [] if stage == "auto" else [stage_setting(int(stage), f"zero_optimization.stage in {source}")]
    optimizer, parameters = (offload_device(settings, section, source) for section in OFFLOAD_SECTIONS["all"])
    return external + offload_settings(optimizer, parameters, f"the offload device in {source}")


def _take_precision(settings: dict[str, Any], source: str) -> list[ExternalSetting]:
    external = []
    for name in (*PRECISIONS, "torch_autocast"):
        section = _section(settings, name, source)
        settings.pop(name, None)
        enabled = section.get("enabled", "auto")
        if enabled not in (True, False, "auto"):
            raise InputError(f"{name}.enabled in {source} cannot be {enabled!r}. Give true, false or auto.")
        if enabled in (False, "auto"):
            continue
        dtype = (section.get("dtype") or "fp16") if name == "torch_autocast" else name
        precision = _DTYPES.get(str(dtype).lower().removeprefix("torch."))
        if precision is None:
            raise InputError(f"{name}.dtype in {source} cannot be {dtype!r}. Give bfloat16 or float16.")
        external.append(ExternalSetting("train.precision", precision, f"{name} in {source}"))
    return external


def _section(settings: dict[str, Any], name: str, source: str) -> dict[str, Any]:
    section = settings.get(name) or {}
    if not isinstance(section, dict):
        raise InputError(f"{name} in {source} cannot be {section!r}. Give a section of keys.")
    return section
