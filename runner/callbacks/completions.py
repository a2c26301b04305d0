"""Shows what a model under GRPO has answered in training."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from runner.data.batch import MicroBatch
from runner.distributed.engine import Engine
from runner.distributed.objective import Forward
from runner.distributed.observer import Observer
from runner.hf.post_training import COMPLETIONS, Completion
from runner.runtime.events import Callback
from runner.trainer.run import Run

_SHOWN = 4  # with each training line


class Completions(Callback, Observer):
    """Logs a few of the latest answers with each training line, as the text `completions`."""

    main_only = True

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: list[Completion] = []

    def before_run(self, run: Run) -> None:
        self._engine.observers.append(self)

    def wrap_forward(self, micro: MicroBatch, function: Forward) -> Forward:
        return noting_completions(function, self._note) if micro.index == 0 else function

    def _note(self, completions: list[Completion]) -> None:
        self._latest = completions

    def on_log(self, run: Run) -> None:
        if "train/loss" in run.line and self._latest:
            run.log_text(COMPLETIONS, describe(self._latest[:_SHOWN]))


def noting_completions(function: Forward, note: Callable[[list[Completion]], object]) -> Forward:
    """Return a task's `function`, which also hands any completions in its output to `note`."""

    def call(data: Any) -> Any:
        output = function(data)
        if isinstance(output, Mapping) and isinstance(output.get(COMPLETIONS), tuple):
            note([Completion(*fields) for fields in output[COMPLETIONS]])
        return output

    return call


def describe(completions: Iterable[Completion]) -> str:
    """Return each prompt once, and under it each answer with its reward. All are quoted, to keep to one line."""
    lines = []
    prompt = None
    for completion in completions:
        if completion.prompt != prompt:
            prompt = completion.prompt
            lines.append(f"Prompt: {prompt!r}")
        lines.append(f"{completion.reward:10.4g}  {completion.text!r}")
    return "\n".join(lines)
