"""Each mistake is told with its place, its cause and a way out."""

import pytest

from runner.runtime.errors import InputError
from runner.setup.check import check_code
from tests.support.configs import CLEAN, load


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("optimizer", "optimiser"), "my.yaml:9: unknown key optimiser. Did you mean optimizer?"),
        (CLEAN.replace("bf16", "bf61"), "my.yaml:8: train.precision cannot be 'bf61'. Did you mean bf16?"),
        (CLEAN + "  name: AdamV\n", "my.yaml:11: there is no optimizer AdamV. Did you mean Adam"),
        (CLEAN + "schedule: {name: cosin}\n", "my.yaml:11: there is no schedule cosin. Did you mean cosine?"),
        (CLEAN + "schedule: {max_lr: 1}\n", "my.yaml:11: the schedule one_cycle takes no max_lr. The peak is"),
        (CLEAN + "  lr: 2\n", "my.yaml:11: optimizer.lr is given twice, first at my.yaml:10"),
        (CLEAN.replace("train:\n", "train:\xa0\n"), "my.yaml:6: a no-break space"),
        (CLEAN.replace("  lr", "\tlr"), "my.yaml:10: a tab"),
        (CLEAN.replace("lr: 0.001", "lr: 0,001"), "my.yaml:10: optimizer.lr is 0,001. For a number, write 0.001"),
        (CLEAN.replace("lr: 0.001", "lr: -1"), "my.yaml:10: optimizer.lr cannot be -1"),
        (CLEAN + "  betas: [0,9, 0,99]\n", "my.yaml:11: optimizer.betas cannot be [0, 9, 0, 99]"),
        (CLEAN.replace("10000", "0"), "my.yaml:7: train.steps cannot be 0. It should be greater than or equal to 1"),
        (CLEAN.replace("10000", "true"), "my.yaml:7: train.steps cannot be True"),
        (CLEAN.replace("  steps: 10000\n", ""), "my.yaml:6: the run has no length"),
        (CLEAN + "extends: my.yaml\n", "my.yaml:11: extends goes in a cycle: my.yaml -> my.yaml"),
        (CLEAN + "extends: gtp\n", "my.yaml:11: gtp is neither a file nor a bundled config. Did you mean gpt?"),
        (CLEAN.replace(" eps", " epsi"), "my.yaml:1: LayerNorm takes no argument epsi. Did you mean eps?"),
        (CLEAN.replace(" normalized_shape: 4,", ""), "my.yaml:1: LayerNorm needs the argument normalized_shape"),
        (CLEAN.replace("LayerNorm", "LayerNrom"), "torch.nn has no LayerNrom. Did you mean LayerNorm?"),
        (
            CLEAN.replace("torch.nn", "nowhere"),
            "my.yaml:1: cannot import nowhere.LayerNorm: there is no module nowhere",
        ),
        (CLEAN + "run_dir: $NOT_SET_ANYWHERE/x\n", "my.yaml:11: run_dir uses $NOT_SET_ANYWHERE, which is not set"),
        (CLEAN + "gradient_accumulation_steps: 4\n", "data.micro_batch_size; accumulation follows"),
        *(
            (CLEAN + f"schedule: {{{typo}}}\n", f"my.yaml:11: {typo} is read as a key with no value")
            for typo in ("warmup:5", "warmup=5", "warmup 5")
        ),
        (
            CLEAN + "schedule: {pct_start: 0,3 }\n",
            "my.yaml:11: 3 is read as a key with no value. Write a number with a",
        ),
        (CLEAN + "slurm: {time: 1:00}\n", "my.yaml:11: SLURM reads 1:00 as 60 seconds"),
        (CLEAN + "max_epochs: 4\n", "Here it is train.epochs"),
        (CLEAN + "epochs: 4\n", "Did you mean train.epochs?"),
        (CLEAN + "  learning_rate: 4\n", "my.yaml:11: AdamW takes no argument learning_rate. Here it is optimizer.lr"),
        (CLEAN.replace("bf16", "32"), "train.precision cannot be 32. Here it is fp32."),
        (CLEAN + "log: {wandb: true}\n", "Give a section of keys, such as {mode: ...}"),
        (CLEAN + "trainer:\n  devices: 2\n", "my.yaml:12: unknown key trainer.devices. Here it is --processes"),
        (CLEAN + "per_device_train_batch_size: 4\n", "Here it is data.micro_batch_size"),
        (CLEAN + "slurm: {nodes: 2-8}\n", "my.yaml:11: on a range of nodes the model is the same only with data.micro"),
        (CLEAN + 'slurm: {account: "a\\n#SBATCH --x"}\n', "Give one line of text"),
        (CLEAN + "log: {wandb: {projet: x}}\n", "takes no argument projet. Did you mean project?"),
        (CLEAN + "seed: !!python/object:os.system x\n", "is not supported"),
        (CLEAN.encode() + "# é\n".encode("latin-1"), "my.yaml:11: this is neither UTF-8 nor UTF-16"),
        *(
            (CLEAN.encode(encoding), "my.yaml:1: a NUL character, as in UTF-32, or in UTF-16 with no byte-order mark")
            for encoding in ("utf-16-le", "utf-16-be", "utf-32")
        ),
        (f"# {'é' * 200}\n{CLEAN}name: a\x07\n", "my.yaml:12: a control character"),
        (CLEAN.replace("  lr", "\tlr").encode("utf-16"), "my.yaml:10: a tab"),
    ],
)
def test_a_mistake_is_named_with_its_place(content, message):
    with pytest.raises(InputError) as caught:
        load(content, check=check_code)
    assert message in str(caught.value)


def test_several_mistakes_are_reported_together():
    content = CLEAN.replace("bf16", "int4").replace("shuffle", "shufle").replace(" eps", " epsi") + "seed: 1\nseed: 2\n"
    with pytest.raises(InputError) as caught:
        load(content, "log.every_step=1", check=check_code)
    places = [line.partition(": ")[0] for line in str(caught.value).splitlines()]
    assert places == ["command line", "my.yaml:1", "my.yaml:5", "my.yaml:8", "my.yaml:12"]


def test_a_joiner_inside_a_name_is_no_mistake():
    name = "\U0001f468\u200d\U0001f52c"
    assert load(CLEAN + f"name: {name}\n").name == name
