"""DPO and GRPO beside TRL's trainers, on the same pairs and on the same completions."""

import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import runner
from runner.hf import DPO, GRPO, Pairs
from tests.support import toys
from tests.support.language_models import CHAT_ML, save_model, save_tokenizer
from tests.support.runs import assert_close, curve, weights

pytestmark = pytest.mark.ecosystem
STEPS = 3
SETTINGS = {"max_steps": STEPS, "optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
SETTINGS |= {"max_grad_norm": 0, "bf16": False, "gradient_checkpointing": False, "use_cpu": True}
SETTINGS |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}


@pytest.fixture(autouse=True)
def model():
    save_model(folder=save_tokenizer(CHAT_ML.replace("<|im_end|>\n", "</s>")), initializer_range=0.2)


def fit(task, data):
    config = toys.bare(
        data={"batch_size": 4, "micro_batch_size": 3, "shuffle": False},
        train={"steps": STEPS, "device": "cpu"},
        optimizer={"name": "SGD", "lr": 0.1},
        schedule={"name": "constant"},
    )
    return runner.fit(config, task=task, train=data)


def assert_as_trained_by(trainer, result):
    assert curve(result.run_dir) == pytest.approx([line["loss"] for line in trainer.state.log_history[:-1]], abs=1e-5)
    assert_close(weights(result.run_dir), {f"model.{name}": value for name, value in trainer.model.named_parameters()})


def turn(role, text):
    return [{"role": role, "content": text}]


@pytest.mark.parametrize("is_chat", [True, False])
def test_dpo_on_the_same_file(is_chat):
    import trl

    texts = [(letter * 3, " yes" * (1 + number), " no" * (4 - number)) for number, letter in enumerate("abcd")]
    records = [{"prompt": prompt, "chosen": good, "rejected": bad} for prompt, good, bad in texts]
    if is_chat:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        records = [{key: turn(roles[key], text) for key, text in record.items()} for record in records]
    Path("pairs.json").write_text(json.dumps(records))
    result = fit(DPO("tokenizer"), Pairs("pairs.json", "tokenizer", template=None if is_chat else False))

    arguments = trl.DPOConfig("theirs", per_device_train_batch_size=4, **SETTINGS)
    trainer = trl.DPOTrainer("tokenizer", args=arguments, train_dataset=datasets.Dataset.from_list(records))
    trainer.train()
    assert_as_trained_by(trainer, result)


@pytest.mark.parametrize("beta", [0, 0.2])
def test_grpo_on_the_same_completions(beta, monkeypatch):
    import trl

    def generate(model, input_ids, **_):
        """Each prompt's answers are of three lengths, and follow from its letter."""
        answers = torch.zeros(len(input_ids), 7, dtype=torch.long)
        for row, prompt in enumerate(input_ids.tolist()):
            letter = max(token for token in prompt if prompt.count(token) > 6)
            length = 1 + (letter + 2 * row) % 3 + row % 3
            answers[row, :length] = letter + torch.arange(length)
        return torch.cat([input_ids, answers], 1)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", generate)
    records = [{"prompt": turn("user", letter * 9)} for letter in "wxyz"]
    settings = {"max_new_tokens": 7, "temperature": 0.7}
    result = fit(GRPO("tokenizer", lambda _, text: len(text) ** 2, 3, settings, beta), records)

    settings = {"num_generations": 3, "max_completion_length": 7, "temperature": 0.7, "beta": beta}
    trainer = trl.GRPOTrainer(
        "tokenizer",
        lambda completions, **_: [len(each[0]["content"]) ** 2 for each in completions],
        trl.GRPOConfig("theirs", per_device_train_batch_size=12, **settings, **SETTINGS),
        datasets.Dataset.from_list(records),
    )
    trainer.train()
    assert_as_trained_by(trainer, result)
