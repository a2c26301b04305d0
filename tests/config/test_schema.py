"""What each key says of itself."""

from runner.config.schema import Effect, Free, Section, effects, keys_marked
from runner.config.values import Count


def test_every_key_says_whether_it_changes_what_is_learned():
    assert [key for key, effect in effects() if effect is None] == []


def test_a_key_that_does_not_say_is_found_even_in_a_free_section():
    class Inner(Section):
        marked: Free[Count] = 1
        unmarked: Count = 1

    class Outer(Section):
        inner: Free[Inner]

    assert dict(effects(Outer)) == {"inner.marked": Effect.FREE, "inner.unmarked": None}


def test_a_resume_compares_the_keys_that_checkpoints_have_recorded():
    """A key that joins these needs a default of null or [], or every older run would seem to have changed it."""
    assert set(keys_marked(Effect.LEARNED)) == {
        *("seed", "task", "optimizer", "optimizers", "schedule", "guard.spike_factor", "guard.spike_window"),
        *("data.train", "data.collate", "data.batch_size", "data.batches_per_step"),
        *("data.shuffle", "data.drop_last", "data.limit_train", "train.steps_per_epoch", "train.clip_grad_norm"),
        *("train.precision", "train.ema_decay", "train.sync_batchnorm", "train.skip_steps", "train.freeze"),
        *("train.init_from", "train.init_skip", "data.batch_schedule"),
    }
    assert set(keys_marked(Effect.LENGTH)) == {"train.steps", "train.epochs", "train.tokens"}
