"""Every config key, with its type, default and meaning. The JSON Schema and the reference are made from this."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from runner.config.values import (
    Amount,
    Count,
    Limit,
    Line,
    Lines,
    Nodes,
    Positive,
    SlurmTime,
    Texts,
    Whole,
    any_case,
    flag_or_word,
    spelled_as,
    without_null_target,
)

Target = dict[str, Any]
Sets = Annotated[Target, AfterValidator(without_null_target)]
HELD_OUT = (("data", "val"), ("data", "test"))
WANDB_TEXT_KEYS = ("project", "entity", "name", "group", "notes", "job_type", "id")  # even when typed as numbers

# Only for their spelling: any class that torch has is accepted.
_OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
_SCHEDULES = (
    "one_cycle cosine linear wsd constant ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR "
    "ExponentialLR LinearLR MultiStepLR PolynomialLR ReduceLROnPlateau StepLR"
)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {} if value is None else value
        containers = {name for name, field in cls.model_fields.items() if field.default_factory is not None}
        return {key: item for key, item in value.items() if item is not None or key not in containers}


class OpenSection(Section):
    """A section whose other keys are passed on as arguments."""

    model_config = ConfigDict(extra="allow")

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}


class DataSection(Section):
    train: Target | None = None
    """A `_target_` that gives a map-style dataset, a stream, a DataLoader or ready-made batches."""
    val: Sets | None = None
    """The same for validation, or several under their names."""
    test: Sets | None = None
    """The same for a final test on the best checkpoint."""
    collate: Target | str | None = None
    """A function's import path, or a `_target_`. Default: torch's `default_collate`."""
    batch_size: Count | None = None
    """Samples per update, over all processes."""
    micro_batch_size: Count | None = None
    """Most samples per forward pass. Default: a process's share at the first start, kept at a resume."""
    batches_per_step: Count | None = None
    """For data that yields ready-made batches: how many of them make one update. Default: 1."""
    shuffle: bool = True
    """Shuffle a map-style training set anew for each pass. Streams and DataLoaders keep their own order."""
    drop_last: bool = False
    """Leave out a short last training batch."""
    workers: Whole = 0
    """Loader processes for each training process. A stream is read by at most one."""
    replay: bool | None = None
    """Resume a stream by replay although it has a `state_dict`. Default: only a shuffled `datasets` stream."""
    limit_train: Limit | None = None
    """Most training batches in a pass: a count (`10`) or a fraction (`0.1`)."""
    limit_val: Limit | None = None
    """The same for each validation set."""
    limit_test: Limit | None = None
    """The same for each test set."""


class TrainSection(Section):
    epochs: Count | None = None
    """Epochs to train. With `steps` too, the first reached ends the run."""
    steps: Count | None = None
    """Updates to make."""
    steps_per_epoch: Count | None = None
    """Default: one pass over the data. When set, the data cycles on across epochs."""
    clip_grad_norm: Positive | None = None
    """Clip gradients to this global norm."""
    precision: Annotated[Literal["auto", "fp32", "tf32", "bf16", "fp16"], any_case] = "auto"
    """`auto`: what accelerate was told, else fp32."""
    strategy: Annotated[Literal["auto", "ddp", "zero1", "zero2", "zero3", "fsdp"], any_case] = "auto"
    """`auto`: what accelerate was told, else ddp."""
    device: Annotated[Literal["auto", "cpu", "cuda"], any_case] = "auto"
    """`auto`: CUDA where there is one."""
    compile: Annotated[
        bool | Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"], flag_or_word
    ] = False
    """Use `torch.compile`: `true`, or one of its modes."""
    deterministic: bool = False
    """Use only deterministic kernels, which a bit-exact resume on a GPU needs."""
    resume: str = "auto"
    """`auto`, `never`, or a checkpoint's path."""
    allow_changes: Texts = Field(default_factory=list)
    """Keys that may differ from the checkpoint's although they change what is learned."""
    init_from: str | None = None
    """Start a new run from the weights of a run folder, a checkpoint or a safetensors file."""
    max_minutes: Positive | None = None
    """Save and end as interrupted after this much wall time."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep an exponential moving average of the weights, for validation, test and export."""
    activation_checkpointing: Texts = Field(default_factory=list)
    """Names of module classes whose activations are recomputed in the backward pass."""
    sync_batchnorm: bool = False
    """Let BatchNorm see the micro-batches of all processes together (CUDA only)."""
    offload: Annotated[Literal["none", "optimizer", "all"], any_case] = "none"
    """Under ZeRO, keep the optimizer's state on the CPU; with `all` (zero3) the parameters too."""
    deepspeed: str | dict[str, Any] | None = None
    """A DeepSpeed JSON file, or its content."""
    init_memory_mb: Whole | None = 256
    """Under zero3 and fsdp, weights beyond this much are built outside the process's memory. `null`: none are."""
    debug_steps: Count = 5
    """Most steps in debug mode."""


class ScheduleSection(OpenSection):
    name: Annotated[str, spelled_as(_SCHEDULES)] = "one_cycle"
    """`one_cycle`, `cosine`, `linear`, `wsd`, `constant`, or a torch scheduler. Other keys are its arguments."""
    target: str | None = Field(None, alias="_target_")
    """A scheduler's import path, in place of `name`. It is called with the optimizer first."""
    interval: Annotated[Literal["step", "batch", "epoch"], any_case] | None = None
    """What a torch scheduler counts; `batch` means `step`. Default: steps, or epochs when it has a monitor."""
    frequency: Count = 1
    """A torch scheduler is stepped once in this many intervals."""
    monitor: str | None = None
    """The metric that a scheduler is stepped with. Default for ReduceLROnPlateau: `eval.monitor`."""


class GroupSection(OpenSection):
    params: Texts
    """Patterns of parameter names. Other keys, such as `lr`, hold for these parameters."""


class OptimizerSection(OpenSection):
    name: Annotated[str, spelled_as(_OPTIMIZERS)] = "AdamW"
    """A `torch.optim` class. Other keys, such as `lr` and `weight_decay`, are its arguments."""
    target: str | None = Field(None, alias="_target_")
    """An optimizer's import path, in place of `name`. It is called with the parameter groups first."""
    no_decay: Texts = Field(default_factory=list)
    """Patterns of parameter names that get no weight decay."""
    groups: list[GroupSection] = Field(default_factory=list)
    """Parameter groups. A parameter belongs to the first that matches it."""


class NamedOptimizerSection(OptimizerSection):
    params: Texts
    """Patterns of the parameter names that this optimizer updates."""
    schedule: ScheduleSection | None = None
    """Its own schedule. Default: the top-level one."""


class EvalSection(Section):
    every_steps: Count | None = None
    """Default: at each epoch's end. Always after the last step."""
    monitor: str = "val/loss"
    """The metric that picks the best checkpoint. With no validation set, the epoch's training loss."""
    mode: Annotated[Literal["min", "max"], any_case] = "min"
    """Whether less or more of it is better."""
    patience: Count | None = None
    """Stop early after this many evaluations in a row without improvement."""
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    """The least change that `patience` counts as an improvement."""


class CheckpointSection(Section):
    every_steps: Count | None = None
    """Default: on the timer. Always after the last step, at a new best, and on a stop request."""
    every_minutes: Positive | None = None
    """The timer. Default: 10 minutes, unless `every_steps` is set."""
    keep: Count = 3
    """How many of the newest to keep."""
    keep_best: Whole = 1
    """How many of the best to keep besides."""
    background: Annotated[bool | Literal["auto"], flag_or_word] = "auto"
    """Write while training goes on. `auto`: if a copy of the state fits in memory, and not under zero3 or fsdp."""
    shard_mb: Count = 256
    """The size at which a new safetensors file is begun."""


class WandbSection(OpenSection):
    mode: Annotated[Literal["auto", "online", "offline", "disabled"], any_case] = "auto"
    """`auto`: WANDB_MODE, else online if logged in, else offline. Other keys go to `wandb.init`."""
    upload_model: bool = False
    """Upload the final weights as an artifact."""


class ProfileSection(Section):
    start: Count | None = None
    """The first step to trace with torch's profiler."""
    steps: Count = 3
    """How many steps to trace."""


class LogSection(Section):
    every_steps: Count = 10
    """Steps between training lines."""
    wandb: WandbSection = Field(default_factory=WandbSection)
    tensorboard: bool = False
    """Write TensorBoard event files."""
    histograms_every_steps: Count | None = None
    """Send histograms of parameters and gradients to the trackers."""
    peak_tflops: Amount | None = None
    """One device's peak, for model FLOP utilisation; 0 leaves that out. Default: looked up by the GPU's name."""
    profile: ProfileSection = Field(default_factory=ProfileSection)


class GuardSection(Section):
    max_skipped: Count = 25
    """Fail after this many non-finite updates in a row."""
    spike_factor: Annotated[float, Field(gt=1)] | None = None
    """Skip an update whose gradient norm is this many times the recent median."""
    spike_window: Annotated[Count, Field(ge=4)] = 50
    """How many recent norms that median is taken over. It applies once half of them are there."""
    hang_seconds: Positive | None = 1800.0
    """Write every rank's stack and exit when no step ends for this long. `null`: never."""
    grace_seconds: Positive = 7200.0
    """The same limit for the first step, a validation batch or a save."""
    slow_rank_steps: Count | None = 100
    """Compare the ranks' speeds once in this many steps. `null`: never."""


class SlurmSection(Section):
    nodes: Nodes = 1
    """A count, or a range such as `2-8`, which needs `data.micro_batch_size`."""
    gpus_per_node: Whole = 1
    """0 for a CPU job."""
    processes_per_node: Count | None = None
    """Default: one for each GPU, or 1."""
    cpus: Count | None = None
    """CPUs per node. Default: one for each process and each loader worker."""
    memory: Line | None = None
    """Memory per node, such as `64G`."""
    time: SlurmTime | None = None
    """The time limit in one of SLURM's forms, such as `90`, `12:00:00` or `2-00:00:00`."""
    partition: Line | None = None
    """SLURM's `--partition`."""
    account: Line | None = None
    """SLURM's `--account`."""
    qos: Line | None = None
    """SLURM's `--qos`."""
    constraint: Line | None = None
    """SLURM's `--constraint`."""
    setup: Texts = Field(default_factory=list)
    """Shell lines to run first, such as `module load cuda`. Nothing else in a config is shell."""
    sbatch_options: Lines = Field(default_factory=list)
    """More options for sbatch, each as `--name` or `--name=value`."""
    srun_options: Lines = Field(default_factory=list)
    """More options for srun, such as a container's."""
    python: Line | None = None
    """The interpreter that srun starts, as in a container. Default: the one that submitted the job."""
    warning_seconds: Annotated[Count, Field(le=65535)] = 180
    """How long before the time limit the run saves and requeues itself."""
    max_attempts: Count = 2
    """Give up after this many starts in a row that end without a newer checkpoint."""


class Config(Section):
    """A run's whole definition."""

    name: Line | None = None
    """Default: the config file's stem."""
    run_dir: str | None = None
    """Default: `runs/<name>`."""
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """Every random choice of the run follows from it."""
    task: Target | None = None
    """A `_target_` that gives the `nn.Module` to train. Nested targets are built first."""
    data: DataSection = Field(default_factory=DataSection)
    train: TrainSection = Field(default_factory=TrainSection)
    optimizer: OptimizerSection = Field(default_factory=lambda: OptimizerSection.model_validate({}))
    optimizers: dict[str, NamedOptimizerSection] = Field(default_factory=dict)
    """Several optimizers by name, in place of `optimizer`: each has its keys, `params` and perhaps a `schedule`."""
    schedule: ScheduleSection = Field(default_factory=lambda: ScheduleSection.model_validate({}))
    eval: EvalSection = Field(default_factory=EvalSection)
    checkpoint: CheckpointSection = Field(default_factory=CheckpointSection)
    log: LogSection = Field(default_factory=LogSection)
    guard: GuardSection = Field(default_factory=GuardSection)
    callbacks: list[Target] = Field(default_factory=list)
    """`_target_`s that give callbacks, handlers or trackers."""
    slurm: SlurmSection = Field(default_factory=SlurmSection)
    work_dir: str | None = None
    """The folder that relative paths start from. Default: the working folder at the first start."""
    import_paths: Texts = Field(default_factory=list)
    """Folders that a `_target_` is also looked for in. The working folder and the config's own are added."""

    def plain(self) -> dict[str, Any]:
        """The config as nested dicts, lists and scalars."""
        plain = self.model_dump(by_alias=True, warnings=False)
        named = plain["optimizers"].values()
        for section in (plain["optimizer"], plain["schedule"], *named, *(each["schedule"] for each in named)):
            if section:
                del section["_target_" if section["_target_"] is None else "name"]
        return plain

    def replacing(self, values: dict[str, Any]) -> Self:
        """A copy with other values at the given dotted keys."""
        plain = self.plain()
        for key, value in values.items():
            *parents, last = key.split(".")
            section = plain
            for parent in parents:
                section = section[parent]
            section[last] = value
        return self.model_validate(plain)
