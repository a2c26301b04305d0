"""Which samples each batch holds. An order yields batches, pass after pass, from any cursor on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from runner.data.batch import Batch, Dealer
from runner.errors import InputError
from runner.progress import Cursor

Yield = Literal["indices", "index lists", "samples", "batches"]  # what an order's items are


@dataclass(kw_only=True)
class Order:
    name: str  # the config key, for messages
    seed: int
    dealer: Dealer
    batch_size: int  # items per batch
    length: int | None = None  # items per pass, where known
    drop_last: bool = False
    limit: int | None = None  # most items per pass
    yields: Yield = "samples"

    def steps_left(self, offset: int = 0) -> int | None:
        """The batches that remain in a pass after `offset` items."""
        if self.length is None:
            return None
        end = self.length if self.limit is None else min(self.length, self.limit)
        whole, rest = divmod(max(0, end - offset), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        raise NotImplementedError

    def start(self) -> Cursor:
        """The beginning of the first pass, as the data is now."""
        return Cursor()

    def empty(self) -> InputError:
        if self.drop_last and self.length != 0:
            return InputError(
                f"{self.name} has fewer samples than one batch. Lower data.batch_size, or unset data.drop_last."
            )
        return InputError(f"{self.name} is empty. Check the paths and filters that it was built with.")
