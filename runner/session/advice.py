"""Notes on errors that have a known cure."""

import torch

from runner.config.schema import Config


def add_advice(error: Exception, config: Config) -> None:
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        error.add_note(
            "Out of memory. Lower data.micro_batch_size, name your blocks' class in train.activation_checkpointing, "
            f"or move train.strategy (now {config.train.strategy}) towards zero3 or fsdp. None of these changes the "
            "batches or the schedule: run the command again with it, and the run resumes from its last checkpoint."
        )
    elif isinstance(error, AttributeError) and text.endswith(("attribute 'log'", "attribute 'log_dict'")):
        error.add_note('To log a value, return it from forward, as in {"loss": loss, "accuracy": accuracy}.')
    elif "Expected more than 1 value per channel" in text:
        error.add_note("BatchNorm got a micro-batch of one sample. Set data.drop_last, or raise data.micro_batch_size.")
