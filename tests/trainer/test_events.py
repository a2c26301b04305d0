"""Events, filters, handles, callbacks' state, and what a handler may ask for."""

import random

import pytest

import runner
from tests.support import toys
from tests.support.runs import lines, summary


def test_the_order_of_events():
    seen = []
    handlers = [
        runner.on(event, lambda run, event=event: seen.append(event)) for event in runner.Event if event != "on_log"
    ]
    runner.fit(
        toys.noisy(checkpoint={"keep_best": 0}), overrides=["train.epochs=1", "data.limit_train=2"], callbacks=handlers
    )
    steps = ["before_step", "after_step"] * 2
    assert seen == [
        "before_run",
        "before_epoch",
        *steps,
        "before_eval",
        "after_eval",
        "after_epoch",
        "before_save",
        "after_save",
        "after_run",
    ]


def test_filters_count_their_own_event_across_resumes():
    seen = []

    def note(name):
        return lambda run: seen.append((name, run.step, run.epoch, run.step_in_epoch))

    for stop in (3, 4, 8, 99):
        handlers = [
            runner.on("after_step", note("fifth"), every=5),
            runner.on("after_eval", note("second validation"), once=2),
            runner.on("before_epoch", note("odd epoch"), when=lambda run, count: count % 2 == 1),
        ]
        runner.fit(toys.noisy(), callbacks=[*handlers, toys.interrupt_at(stop)])
    assert seen == [
        ("odd epoch", 0, 0, 0),
        ("fifth", 5, 1, 1),
        ("second validation", 8, 1, 4),
        ("odd epoch", 8, 2, 0),
        ("fifth", 10, 2, 2),
    ]


def test_handles_custom_events_and_suspension():
    seen = []

    class Source(runner.Callback):
        events = ("tick",)

        def after_step(self, run):
            with pytest.raises(KeyError), run.suspended():
                run.fire("tick")
                raise KeyError
            run.fire("tick")
            if run.step == 3:
                handle.remove()

    handle = runner.on("tick", lambda run: seen.append(run.step))
    runner.fit(toys.noisy(), callbacks=[handle, Source()])
    assert seen == [1, 2, 3]


class Misspelt(runner.Callback):
    def after_stepp(self, run): ...


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (runner.on("after_stp", print), "Unknown event after_stp. Did you mean after_step?"),
        (runner.on("before_run", lambda run: run.fire("tock")), "Unknown event tock"),
        (Misspelt(), "Misspelt.after_stepp is not an event. Did you mean after_step?"),
        (print, "For a plain function, use runner.on"),
    ],
)
def test_an_unknown_event_is_an_error(callback, message):
    with pytest.raises(runner.InputError, match=message):
        runner.fit(toys.noisy(), callbacks=[callback])


class Tally(runner.Callback):
    def __init__(self):
        self.steps = []

    def after_step(self, run):
        self.steps.append(run.step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_callbacks_and_other_objects_keep_their_state():
    for stop in (5, 99):
        tally, other = Tally(), Tally()
        keep = runner.on("before_run", lambda run, other=other: run.keep("other", other))
        runner.fit(
            toys.noisy(),
            callbacks=[tally, keep, runner.on("after_step", other.after_step, every=4), toys.interrupt_at(stop)],
        )
    assert (tally.steps, other.steps) == (list(range(1, 13)), [4, 8, 12])


def test_one_process_can_finish_the_run_and_handlers_can_log(fit_on):
    stop = runner.on("after_step", runner.Run.stop, when=lambda run, count: count == 5 and run.rank == 1)
    log = runner.on("after_step", lambda run: run.log({"train/mine": run.outputs["loss"], "other": 2}), once=3)
    for _ in range(2):
        assert fit_on(2, toys.noisy(), callbacks=[stop, log]).status == summary("runs/run")["status"] == "finished"
    kinds = [
        (line["step"], sorted(line.keys() & {"train/loss", "train/mine", "val/loss", "other"}))
        for line in lines("runs/run")
    ]
    assert kinds == [
        (3, ["train/loss", "train/mine"]),
        (3, ["other"]),
        (4, ["val/loss"]),
        (5, ["train/loss"]),
        (5, ["val/loss"]),
    ]


def test_a_handler_sees_the_exception():
    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        runner.fit(
            toys.noisy(callbacks=toys.fault(step=2)),
            callbacks=[runner.on("on_exception", lambda run: seen.append(run.exception))],
        )
    assert seen == [caught.value]


def test_what_handlers_draw_follows_only_the_seed_and_the_step(on):
    def draws(*overrides):
        seen = []
        handlers = [
            runner.on(event, lambda run: seen.append(random.random())) for event in ("before_epoch", "after_step")
        ]
        runner.fit(toys.noisy(), overrides=overrides, callbacks=handlers)
        return seen

    alone = draws("name=alone", "eval.every_steps=5", "data.micro_batch_size=16")
    assert on(2, draws) == [alone] * 2 and len(set(alone)) == 15


class Scorer(runner.Callback):
    main_only = True

    def after_eval(self, run):
        run.log({"score": run.step})


def test_a_monitor_that_only_rank_zero_logs_holds_for_all(fit_on):
    result = fit_on(2, toys.noisy(eval={"monitor": "score", "mode": "min", "patience": 1}), callbacks=[Scorer()])
    assert (result.step, result.best["step"]) == (8, 4)


class Profiler(Tally):
    """Named as a built-in callback is."""


def test_a_callbacks_state_does_not_depend_on_which_built_in_ones_are_on():
    runner.fit(toys.noisy(), callbacks=[Profiler(), toys.interrupt_at(5)])
    runner.fit(toys.noisy(), overrides=["log.profile.start=99"], callbacks=[own := Profiler()])
    assert own.steps == list(range(1, 13))


def test_every_process_gives_a_callback_its_own_state(on):
    def train(stop):
        first, second = Tally(), Tally()
        first.main_only, first.steps = True, ["the first's"]
        runner.fit(toys.noisy(), callbacks=[first, second, toys.interrupt_at(stop)])
        return second.steps

    on(2, lambda: train(5))
    assert on(2, lambda: train(99)) == [list(range(1, 13))] * 2


def test_state_that_was_numbered_after_a_built_in_namesake_is_found():
    earlier = Tally()
    keep = runner.on("before_run", lambda run: run._trainer.state.keep("callbacks/Profiler-2", earlier))
    runner.fit(toys.noisy(), callbacks=[keep, runner.on("after_step", earlier.after_step), toys.interrupt_at(5)])
    for stop in (8, 99):
        runner.fit(toys.noisy(), callbacks=[own := Profiler(), toys.interrupt_at(stop)])
    assert own.steps == list(range(1, 13))
