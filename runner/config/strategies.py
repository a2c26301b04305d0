"""What each strategy does. Code outside config/ and distributed/ asks this table, and never for a strategy's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StrategyTraits:
    """What a strategy shards over the processes, and which library does it."""

    shards_optimizer: bool = False
    shards_gradients: bool = False
    shards_weights: bool = False
    uses_deepspeed: bool = False


_TRAITS = {
    "ddp": StrategyTraits(),
    "zero1": StrategyTraits(shards_optimizer=True, uses_deepspeed=True),
    "zero2": StrategyTraits(shards_optimizer=True, shards_gradients=True, uses_deepspeed=True),
    "zero3": StrategyTraits(shards_optimizer=True, shards_gradients=True, shards_weights=True, uses_deepspeed=True),
    "fsdp": StrategyTraits(shards_optimizer=True, shards_gradients=True, shards_weights=True),
}


def traits_of(strategy: str) -> StrategyTraits:
    """Return the traits of a value of `train.strategy`. An `auto` that no launcher has settled counts as ddp."""
    return _TRAITS["ddp" if strategy == "auto" else strategy]
