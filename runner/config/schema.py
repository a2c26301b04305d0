"""Every config key, with its type, default and meaning. The JSON Schema and the reference are made from this."""

import math
from collections.abc import Iterator
from enum import Enum
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, model_validator
from pydantic.fields import FieldInfo

from runner.config.literals import Word
from runner.config.origin import Origin
from runner.config.values import (
    Amount,
    Count,
    Limit,
    Line,
    Lines,
    Nodes,
    Positive,
    SlurmTime,
    Steps,
    Texts,
    Whole,
    any_case,
    flag_or_word,
    spelled_as,
    without_null_target,
)
from runner.runtime.redaction import redact


class Effect(Enum):
    """What a key does to a run's result, and so whether a resume may change it. Every key is marked with one."""

    LEARNED = "changes what is learned"  # a resume refuses another value, unless train.allow_changes names the key
    LENGTH = "sets the length"  # it may change as long as the steps so far would have had the same rates
    FREE = "free"  # it may change at any resume


_Value = TypeVar("_Value")
Learned = Annotated[_Value, Effect.LEARNED]  # on a section, it holds for all keys in that section
Length = Annotated[_Value, Effect.LENGTH]
Free = Annotated[_Value, Effect.FREE]

Target = dict[str, Any]  # a `_target_` and its arguments
Sets = Annotated[Target, AfterValidator(without_null_target)]  # one set's target, or several under their names
HELD_OUT = (("data", "val"), ("data", "test"))
WANDB_TEXT_KEYS = ("project", "entity", "name", "group", "notes", "job_type", "id")  # text even if typed as numbers

# These lists only correct a name's letter case. Any class that torch has is accepted.
_OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
_SCHEDULES = (
    "one_cycle cosine linear wsd constant ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR "
    "ExponentialLR LinearLR MultiStepLR PolynomialLR ReduceLROnPlateau StepLR"
)


class Section(BaseModel):
    """A part of the config. It refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        """Give an empty section, list or dict its default, and read an unquoted None as null."""
        if value is None:
            return {}
        if not isinstance(value, dict):
            return value
        given = {}
        for key, item in value.items():
            field = cls.model_fields.get(key)
            if _means_null(item, field):
                item = None
            is_container = field is not None and field.default_factory is not None
            if item is None and is_container:
                continue
            given[key] = item
        return given


def _means_null(item: Any, field: FieldInfo | None) -> bool:
    """Return whether a value is the word None, typed for a key that may be unset."""
    if not isinstance(item, Word) or item.meaning is not None:
        return False
    return field is None or field.default_factory is not None or field.default is None


class OpenSection(Section):
    """A section whose other keys are passed on as arguments."""

    model_config = ConfigDict(extra="allow")

    @property
    def arguments(self) -> dict[str, Any]:
        """The keys that are passed on, without those that are null."""
        extra = self.model_extra or {}
        return {key: value for key, value in extra.items() if value is not None}


class BatchStage(Section):
    """A stretch at a run's start in which batches are smaller."""

    batch_size: Count
    """Samples per update, over all processes."""
    until_step: Count | None = None
    """The last step of this size."""
    until_tokens: Count | None = None
    """It lasts until the run has this many tokens, as the task's `weight` counts them."""


class DataSection(Section):
    """The sets of data, and how they are cut into batches."""

    train: Learned[Target | None] = None
    """A `_target_` that gives a map-style dataset, a stream, a DataLoader or ready-made batches."""
    val: Free[Sets | None] = None
    """The same for validation, or several under their names."""
    test: Free[Sets | None] = None
    """The same for a final test on the best checkpoint."""
    predict: Free[Sets | None] = None
    """One set, which needs no labels, for `lockstep predict`. Default: `data.test`."""
    collate: Learned[Target | str | None] = None
    """A function's import path, or a `_target_`. Default: torch's `default_collate`."""
    batch_size: Learned[Count | None] = None
    """Samples per update, over all processes."""
    batch_schedule: Learned[list[BatchStage]] = Field(default_factory=list)
    """The growing sizes that come before `batch_size`, such as `[{batch_size: 32, until_step: 100}]`."""
    micro_batch_size: Free[Annotated[Count | Literal["auto"] | None, any_case]] = None
    """Most samples in a call of the task. Default: a process's share; `auto`: the most that fit. Kept at a resume."""
    batches_per_step: Learned[Count | None] = None
    """For data that yields ready-made batches: how many of them make one update. Default: 1."""
    shuffle: Learned[bool] = True
    """Shuffle a map-style training set anew for each data epoch. Streams and DataLoaders keep their own order."""
    drop_last: Learned[bool] = False
    """Leave out a short last training batch."""
    workers: Free[Whole] = 0
    """Loader processes for each training process. A stream is read by at most one."""
    replay: Free[bool | None] = None
    """Resume a stream by replay although it has a `state_dict`. Default: only a shuffled `datasets` stream."""
    allow_differences: Free[bool] = False
    """Go on although the data differs between the processes, or is not as it was when a resume reads it again."""
    limit_train: Learned[Limit | None] = None
    """Most training batches in a data epoch: a count (`10`) or a fraction (`0.1`)."""
    limit_val: Free[Limit | None] = None
    """The same for each validation set."""
    limit_test: Free[Limit | None] = None
    """The same for each test set."""

    @property
    def fixed_micro_batch_size(self) -> int | None:
        """The `micro_batch_size`, if it is a number."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size


class FreezeSection(Section):
    """A part of the task that is not trained, for good or for a while."""

    params: Texts
    """Patterns of parameter names."""
    until_step: Count | None = None
    """They are frozen in this many updates."""
    until_epoch: Count | None = None
    """They are frozen in this many epochs. With `until_step` too, the first reached ends it."""
    batchnorm: Annotated[Literal["eval", "train"], any_case] = "eval"
    """The mode of the part's BatchNorm meanwhile. In `train` it uses and records the micro-batches' statistics."""


class ParallelSection(Section):
    """How many processes share one micro-batch, or one layer's experts."""

    tensor: Free[Count] = 1
    """Split each layer's weights and heads over this many processes. Keep them within a node."""
    context: Free[Count] = 1
    """Split each sequence over this many processes."""
    expert: Free[Count] = 1
    """Spread each layer's experts over this many processes, which have different tokens."""

    @property
    def team_size(self) -> int:
        """The processes that share one micro-batch."""
        return self.tensor * self.context

    @property
    def least_processes(self) -> int:
        """The number that the count of processes must be a multiple of."""
        return self.tensor * math.lcm(self.context, self.expert)

    def __str__(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in self if size > 1)


class TrainSection(Section):
    """How long to train, and how the updates are computed."""

    epochs: Length[Count | None] = None
    """Epochs to train. With `steps` or `tokens` too, the first reached ends the run."""
    steps: Length[Count | None] = None
    """Updates to make."""
    tokens: Length[Count | None] = None
    """End when the task's `weight`, such as predicted tokens, sums to this. The schedule follows the share spent."""
    steps_per_epoch: Learned[Count | None] = None
    """Default: one data epoch, which reads the data once. When set, the data cycles on across epochs."""
    skip_steps: Learned[Steps] = Field(default_factory=list)
    """Steps that make no update, such as `[120, 300-310]`. All else stays in place. A resume may add later ones."""
    freeze: Learned[list[FreezeSection]] = Field(default_factory=list)
    """Parts that are not trained, such as `[{params: model.backbone, until_step: 500}]`."""
    clip_grad_norm: Learned[Positive | None] = None
    """Clip gradients to this global norm."""
    precision: Learned[Annotated[Literal["auto", "fp32", "tf32", "bf16", "fp16", "fp8"], any_case]] = "auto"
    """`auto`: what accelerate was told, else fp32. `fp8` is bf16 with float8 in the linear layers."""
    strategy: Free[Annotated[Literal["auto", "ddp", "zero1", "zero2", "zero3", "fsdp"], any_case]] = "auto"
    """`auto`: what accelerate was told, else ddp."""
    shard_size: Free[Count | None] = None
    """Under fsdp, shard within groups of this many processes, such as a node's, and replicate across the groups."""
    parallel: ParallelSection = Field(default_factory=ParallelSection)
    device: Free[Annotated[Literal["auto", "cpu", "cuda"], any_case]] = "auto"
    """`auto`: CUDA where there is one."""
    compile: Free[
        Annotated[
            bool | Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"], flag_or_word
        ]
    ] = False
    """Use `torch.compile`: `true`, or one of its modes."""
    exact: Free[bool] = False
    """The same bits on any layout but zero3. Needs `data.micro_batch_size`, and implies `deterministic`."""
    threads: Free[Count | None] = None
    """CPU threads of each process. Default: a share of the cores, or 1 under `exact`, where it affects the bits."""
    deterministic: Free[bool] = False
    """Use only deterministic kernels, which a bit-exact resume on a GPU needs."""
    resume: Free[str] = "auto"
    """`auto`, `never`, or a checkpoint's path."""
    allow_changes: Free[Texts] = Field(default_factory=list)
    """Keys that may differ from the checkpoint's although they change what is learned."""
    allow_stateful_forward: Free[bool] = False
    """Go on although `forward` changes the task's state in a way that follows the process count."""
    init_from: Learned[str | None] = None
    """Start a new run from the weights of a run, a checkpoint, a Hugging Face folder or a file."""
    init_skip: Learned[Texts] = Field(default_factory=list)
    """Patterns of the weights that `init_from` leaves out, such as a new head's."""
    init_progress: Free[bool] = False
    """Also take the step and the optimizer's state, from a checkpoint of Lightning or the Hugging Face Trainer."""
    max_minutes: Free[Positive | None] = None
    """Save and end as interrupted after this much wall time."""
    ema_decay: Learned[Annotated[float, Field(gt=0, lt=1)] | None] = None
    """Keep an exponential moving average of the weights, for validation, test and export."""
    activation_checkpointing: Free[Texts] = Field(default_factory=list)
    """Names of module classes whose activations are recomputed in the backward pass."""
    sync_batchnorm: Learned[bool] = False
    """Let BatchNorm see the micro-batches of all processes together (CUDA only)."""
    offload: Free[Annotated[Literal["none", "optimizer", "all"], any_case]] = "none"
    """Under ZeRO, keep the optimizer's state on the CPU; with `all` (zero3) the parameters too."""
    deepspeed: Free[str | dict[str, Any] | None] = None
    """A DeepSpeed JSON file, or its content."""
    init_memory_mb: Free[Whole | None] = 256
    """Under zero3 and fsdp, weights beyond this much are built outside the process's memory. `null`: none are."""
    debug_steps: Free[Count] = 5
    """Most steps in debug mode."""


class ScheduleSection(OpenSection):
    """How the learning rate moves."""

    name: Annotated[str, spelled_as(_SCHEDULES)] = "one_cycle"
    """`one_cycle`, `cosine`, `linear`, `wsd`, `constant`, or a torch scheduler. Other keys are its arguments."""
    target: str | None = Field(None, alias="_target_")
    """A scheduler's import path, in place of `name`. It is called with the optimizer first."""
    interval: Annotated[Literal["step", "batch", "epoch"], any_case] | None = None
    """What a torch scheduler counts; `batch` means `step`. It may be left out where that is clear."""
    frequency: Count = 1
    """A torch scheduler is stepped once in this many intervals."""
    monitor: str | None = None
    """The metric that a scheduler is stepped with. Default for ReduceLROnPlateau: `eval.monitor`."""


class GroupSection(OpenSection):
    """Some of an optimizer's parameters, with settings of their own."""

    params: Texts
    """Patterns of parameter names. Other keys, such as `lr`, hold for these parameters."""


class LayerRatesSection(Section):
    """Learning rates that fall from the output towards the input."""

    decay: Annotated[float, Field(gt=0, le=1)]
    """Each layer's rate over that of the layer above. Parameters in no layer, such as the head's, are on top."""
    layers: list[Texts]
    """From the input up. Each is a list of patterns, or one pattern, in which a `*` makes a layer of each match."""


class OptimizerSection(OpenSection):
    """An optimizer and its arguments."""

    name: Annotated[str, spelled_as(_OPTIMIZERS)] = "AdamW"
    """A `torch.optim` class. Other keys, such as `lr` and `weight_decay`, are its arguments."""
    target: str | None = Field(None, alias="_target_")
    """An optimizer's import path, in place of `name`. It is called with the parameter groups first."""
    no_decay: Texts = Field(default_factory=list)
    """Patterns of parameter names that get no weight decay."""
    groups: list[GroupSection] = Field(default_factory=list)
    """Parameter groups. A parameter belongs to the first that matches it."""
    layer_rates: LayerRatesSection | None = None
    """Layer-wise rates, such as `{decay: 0.8, layers: [model.embed, "model.blocks.*"]}`."""


class NamedOptimizerSection(OptimizerSection):
    """One of several optimizers."""

    params: Texts
    """Patterns of the parameter names that this optimizer updates."""
    schedule: ScheduleSection | None = None
    """Its own schedule. Default: the top-level one."""


class EvalSection(Section):
    """When to validate, what counts as the best, and when to stop early."""

    every_steps: Free[Count | None] = None
    """Default: at each epoch's end. Always after the last step."""
    monitor: Free[str] = "val/loss"
    """The metric that picks the best checkpoint. With no validation set, the epoch's training loss."""
    mode: Free[Annotated[Literal["auto", "min", "max"], any_case]] = "auto"
    """Whether less or more of it is better. `auto`: as its torchmetric or a well-known name says."""
    patience: Free[Count | None] = None
    """Stop early after this many evaluations in a row without improvement."""
    min_delta: Free[Annotated[float, Field(ge=0)]] = 0.0
    """The least change that `patience` counts as an improvement."""


class CheckpointSection(Section):
    """When to save, and what to keep."""

    every_steps: Free[Count | None] = None
    """Default: on the timer. Always after the last step, at a new best, and on a stop request."""
    every_minutes: Free[Positive | None] = None
    """The timer. Default: 200 times what a save stalls the run, from 1 to 10 minutes; off with `every_steps`."""
    keep: Free[Count] = 3
    """How many of the newest to keep."""
    keep_best: Free[Whole] = 1
    """How many of the best to keep besides."""
    keep_every_steps: Free[Count | None] = None
    """Also save once in this many steps, and never prune those checkpoints."""
    background: Free[Annotated[bool | Literal["auto"], flag_or_word]] = "auto"
    """Write while training goes on. `auto`: if each process has room for a copy of what it writes."""
    shard_mb: Free[Count] = 256
    """The size at which a new safetensors file is begun. Under ddp, rank zero alone writes a smaller state."""
    mirror: Free[Line | None] = None
    """An fsspec URL, such as `s3://bucket/run`, that gets a copy of the run. It must hold no credentials."""
    mirror_seconds: Free[Positive] = 600.0
    """How long the end of a launch waits for that copy."""


class WandbSection(OpenSection):
    """Weights & Biases."""

    mode: Free[Annotated[Literal["auto", "online", "offline", "disabled"], any_case]] = "auto"
    """`auto`: WANDB_MODE, else online if logged in, else offline. Other keys go to `wandb.init`."""
    upload_model: Free[bool] = False
    """Upload the final weights as an artifact."""


class ProfileSection(Section):
    """Which steps to trace."""

    start: Free[Count | None] = None
    """The first step to trace with torch's profiler."""
    steps: Free[Count] = 3
    """How many steps to trace."""


class LogSection(Section):
    """What is logged, how often, and where."""

    every_steps: Free[Count] = 10
    """Steps between training lines."""
    wandb: WandbSection = Field(default_factory=WandbSection)
    tensorboard: Free[bool] = False
    """Write TensorBoard event files."""
    histograms_every_steps: Free[Count | None] = None
    """Send histograms of parameters and gradients to the trackers."""
    peak_tflops: Free[Amount | None] = None
    """One device's peak, for model FLOP utilisation; 0 leaves that out. Default: looked up by the GPU's name."""
    profile: ProfileSection = Field(default_factory=ProfileSection)


class RollbackSection(Section):
    """When a rise of the training loss takes the run back."""

    factor: Annotated[float, Field(gt=1)] = 2.0
    """A step's loss is high if it is over this many times the median of the 50 steps before the rise."""
    steps: Count = 5
    """The run goes back after this many high steps in a row, and passes over them."""
    margin: Whole = 2
    """It also passes over this many steps before them."""
    limit: Count = 5
    """It fails if it would have to go back more often than this."""


class GuardSection(Section):
    """What to do about bad updates, hangs, and ranks that drift or are slow."""

    max_skipped: Free[Count] = 25
    """Fail after this many non-finite updates in a row."""
    max_skipped_share: Free[Annotated[float, Field(gt=0, le=1)]] = 0.1
    """Fail if more than this share of the steps had a non-finite gradient, and that is more than a few."""
    spike_factor: Learned[Annotated[float, Field(gt=1)] | None] = None
    """Skip an update whose gradient norm is this many times the recent median."""
    spike_window: Learned[Annotated[Count, Field(ge=4)]] = 50
    """How many recent norms that median is taken over. It applies once half of them are there."""
    hang_seconds: Free[Annotated[Positive | Literal["auto"] | None, any_case]] = "auto"
    """Save and exit when no step ends for this long. `auto`: ten times the longest so far, and at least 90."""
    grace_seconds: Free[Positive] = 7200.0
    """The same limit for the first step, a validation batch or a save."""
    rollback: Free[RollbackSection | None] = None
    """Go back when the loss rises and stays high, and pass over those steps. `{}` turns it on with the defaults."""
    audit_steps: Free[Count | None] = None
    """In an exact run, have all processes repeat one micro-batch once in this many steps, and compare the bits."""
    drift_steps: Free[Count | None] = 500
    """Compare the processes' copies of the weights once in this many steps, besides at each save. `null`: only then."""
    slow_rank_steps: Free[Count | None] = 100
    """Compare the ranks' speeds once in this many steps. `null`: never."""


class SlurmSection(Section):
    """The job that `lockstep submit` asks for."""

    nodes: Free[Nodes] = 1
    """A count, or a range such as `2-8`, which needs `data.micro_batch_size`."""
    gpus_per_node: Free[Whole] = 1
    """0 for a CPU job."""
    processes_per_node: Free[Count | None] = None
    """Default: one for each GPU, or 1."""
    cpus: Free[Count | None] = None
    """CPUs per node. Default: one for each process and each loader worker, and at least 4 for each GPU."""
    memory: Free[Line | None] = None
    """Memory per node, such as `64G`. Default: 30G for each GPU, or all of it under `--exclusive`."""
    time: Free[SlurmTime | None] = None
    """The time limit in one of SLURM's forms, such as `90`, `12:00:00` or `2-00:00:00`."""
    partition: Free[Line | None] = None
    """SLURM's `--partition`."""
    account: Free[Line | None] = None
    """SLURM's `--account`."""
    qos: Free[Line | None] = None
    """SLURM's `--qos`."""
    constraint: Free[Line | None] = None
    """SLURM's `--constraint`."""
    setup: Free[Texts] = Field(default_factory=list)
    """Shell lines to run first, such as `module load cuda`. Nothing else in a config is shell."""
    sbatch_options: Free[Lines] = Field(default_factory=list)
    """More options for sbatch, each as `--name` or `--name=value`."""
    srun_options: Free[Lines] = Field(default_factory=list)
    """More options for srun, such as a container's."""
    python: Free[Line | None] = None
    """The interpreter that srun starts, as in a container. Default: the one that submitted the job."""
    snapshot: Free[bool] = True
    """The job runs a copy of the project's source as it was at `submit`, of at most 100 MB and 10,000 files."""
    warning_seconds: Free[Annotated[Count, Field(le=65535)]] = 180
    """How long before the time limit the run saves and requeues itself."""
    max_attempts: Free[Count] = 2
    """Give up after this many starts in a row that end without a newer checkpoint."""


class Config(Section):
    """A run's whole definition, as a config file has it. docs/config-reference.md lists the keys."""

    name: Free[Line | None] = None
    """Default: the config file's stem."""
    run_dir: Free[str | None] = None
    """Default: `runs/<name>`."""
    seed: Learned[Annotated[Whole, Field(lt=2**32)]] = 0
    """Every random choice of the run follows from it."""
    vars: Free[dict[str, Any]] = Field(default_factory=dict)
    """Values of your own, such as `{fold: 0}`, for other keys to take as `${vars.fold}`."""
    task: Learned[Target | None] = None
    """A `_target_` that gives the `nn.Module` to train. Nested targets are built first."""
    data: DataSection = Field(default_factory=DataSection)
    train: TrainSection = Field(default_factory=TrainSection)
    optimizer: Learned[OptimizerSection] = Field(default_factory=lambda: OptimizerSection.model_validate({}))
    optimizers: Learned[dict[str, NamedOptimizerSection]] = Field(default_factory=dict)
    """Several optimizers by name, in place of `optimizer`: each has its keys, `params` and perhaps a `schedule`."""
    schedule: Learned[ScheduleSection] = Field(default_factory=lambda: ScheduleSection.model_validate({}))
    eval: EvalSection = Field(default_factory=EvalSection)
    checkpoint: CheckpointSection = Field(default_factory=CheckpointSection)
    log: LogSection = Field(default_factory=LogSection)
    guard: GuardSection = Field(default_factory=GuardSection)
    callbacks: Free[list[Target]] = Field(default_factory=list)
    """`_target_`s that give callbacks, handlers or trackers."""
    slurm: SlurmSection = Field(default_factory=SlurmSection)
    work_dir: Free[str | None] = None
    """The folder that relative paths start from. Default: the working folder at the first start."""
    import_paths: Free[Texts] = Field(default_factory=list)
    """Folders that a `_target_` is also looked for in. The working folder and the config's own are added."""

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        """The files and the references that the config came from."""
        return self._origin

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self._origin = origin

    def with_origin(self, origin: Origin) -> Self:
        """Return a copy of the config that has this `origin`."""
        copy = self.model_copy()
        copy.origin = origin
        return copy

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        yield from self.recorded().items()

    def recorded(self) -> dict[str, Any]:
        """Return the config as it is written down: with references for the environment's values, and no secret."""
        return dict(redact(self.origin.with_references(self.plain())))

    def plain(self) -> dict[str, Any]:
        """Return the config as nested dicts, lists and scalars, secrets included."""
        plain = self.model_dump(by_alias=True, warnings=False)
        sections = [plain["optimizer"], plain["schedule"]]
        for optimizer in plain["optimizers"].values():
            sections.append(optimizer)
            if optimizer["schedule"]:
                sections.append(optimizer["schedule"])
        for section in sections:  # each has a name or a target, and only the one that counts is kept
            if section["_target_"] is None:
                del section["_target_"]
            else:
                del section["name"]
        return plain

    def replacing(self, values: dict[str, Any]) -> Self:
        """Return a copy with other `values`, each given under its dotted key, such as `train.steps`."""
        plain = self.plain()
        for key, value in values.items():
            *parents, name = key.split(".")
            section = plain
            for parent in parents:
                section = section[parent]
            section[name] = value
        return self.model_validate(plain).with_origin(self.origin)


def effects(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Effect | None]]:
    """Yield each dotted key with its mark. A section that is marked as learned is yielded in place of its keys."""
    for name, field in section.model_fields.items():
        marks = [mark for mark in field.metadata if isinstance(mark, Effect)]
        effect = marks[0] if marks else None
        kind = field.annotation
        if effect is not Effect.LEARNED and not get_args(kind) and isinstance(kind, type) and issubclass(kind, Section):
            yield from effects(kind, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", effect


def keys_marked(effect: Effect) -> tuple[str, ...]:
    """Return the dotted keys that have this mark."""
    return tuple(key for key, mark in effects() if mark is effect)
