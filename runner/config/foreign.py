"""The words of other trainers, and what to say to someone who types them here."""

_OURS = {
    "task": "model",
    "train.epochs": "max_epochs num_train_epochs num_epochs n_epochs",
    "train.steps": "max_steps max_iters num_training_steps",
    "optimizer.lr": "learning_rate lr",
    "optimizer.weight_decay": "weight_decay",
    "data.micro_batch_size, beside data.batch_size for a whole update": (
        "per_device_train_batch_size per_device_eval_batch_size train_micro_batch_size_per_gpu"
    ),
    "data.batch_size": "train_batch_size global_batch_size",
    "data.workers": "num_workers dataloader_num_workers",
    "data.limit_train": "limit_train_batches",
    "data.limit_val": "limit_val_batches",
    "train.clip_grad_norm": "max_grad_norm gradient_clip_val gradient_clipping",
    "train.precision": "bf16 fp16 mixed_precision",
    "train.device": "accelerator",
    "train.activation_checkpointing": "gradient_checkpointing",
    "schedule": "scheduler lr_scheduler lr_scheduler_type",
    "schedule.warmup": "warmup_steps warmup_ratio",
    "log.every_steps": "logging_steps log_every_n_steps",
    "eval.every_steps": "eval_steps val_check_interval",
    "eval.monitor": "metric_for_best_model",
    "eval.mode": "greater_is_better",
    "eval.patience": "early_stopping early_stopping_patience",
    "checkpoint.every_steps": "save_steps",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.keep_best": "save_top_k",
    "run_dir": "output_dir default_root_dir",
    "--debug, on the command line": "fast_dev_run",
    "--processes on the command line, or slurm.gpus_per_node": "devices gpus num_gpus num_processes",
    "slurm.nodes": "num_nodes",
}
_ACCUMULATION = "Set data.batch_size (samples per update) and data.micro_batch_size; accumulation follows from them."

FOREIGN_KEYS = {theirs: f"Here it is {ours}." for ours, names in _OURS.items() for theirs in names.split()}
FOREIGN_KEYS |= dict.fromkeys(("gradient_accumulation_steps", "accumulate_grad_batches"), _ACCUMULATION)

# Only where the nearest spelling would mislead, as tf32 would for 32.
FOREIGN_VALUES = {
    **dict.fromkeys(("32", "32-true", "float32"), "fp32"),
    **dict.fromkeys(("16", "16-mixed", "float16"), "fp16"),
    **dict.fromkeys(("bf16-mixed", "bfloat16"), "bf16"),
    "gpu": "cuda",
    "deepspeed": "zero2",
}
