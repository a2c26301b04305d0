"""Hugging Face models, tiny and built here, against transformers' own losses."""

import json
from pathlib import Path

import datasets
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import runner
from runner.tools.export import export
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, curve, weights

WORDS = ["<eos>", "<unk>", *"abcdefgh"]
TEXTS = [" ".join("abcdefgh"[(row * column) % 8] for column in range(1 + row % 6)) for row in range(14)]
MODELS = {
    "CausalLM": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=10,
            n_embd=8,
            n_layer=2,
            n_head=2,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            bos_token_id=0,
            eos_token_id=0,
        )
    ),
    "Classifier": lambda: transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(
            vocab_size=10,
            dim=8,
            n_layers=1,
            n_heads=2,
            hidden_dim=8,
            dropout=0,
            attention_dropout=0,
            seq_classif_dropout=0,
        )
    ),
    "Seq2Seq": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=10,
            d_model=8,
            d_kv=4,
            d_ff=8,
            num_layers=1,
            num_heads=2,
            dropout_rate=0,
            decoder_start_token_id=0,
        )
    ),
}
FIELDS = {
    "CausalLM": {},
    "Classifier": {"label": "size", "classes": ["short", "long"]},
    "Seq2Seq": {"target": "reversed"},
}
RECORDS = [{"text": text, "size": "long" if len(text) > 5 else "short", "reversed": text[::-2]} for text in TEXTS]


def pretrained(kind):
    """A folder as the Hub would hold it, and a config that trains from it."""
    torch.manual_seed(0)
    MODELS[kind]().save_pretrained("model")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", model_input_names=names
    ).save_pretrained("model")
    Path("data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return toys.bare(
        task={"_target_": f"runner.hf.{kind}", "model": "model"},
        data={
            "train": {"_target_": "runner.datasets.Records", "path": "data.jsonl"},
            "collate": {"_target_": "runner.hf.Collator", "tokenizer": "model", **FIELDS[kind]},
            **{"batch_size": 7, "micro_batch_size": 2, "shuffle": False},
        },
        train={"epochs": 2},
        optimizer={"name": "SGD", "lr": 0.05},
        schedule={"name": "constant"},
    )


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("CausalLM", "zero3"), ("CausalLM", "fsdp"), ("Classifier", "ddp"), ("Seq2Seq", "ddp"), ("Seq2Seq", "fsdp")],
)
def test_training_matches_whole_padded_batches_and_the_export_loads(fit_on, kind, strategy):
    result = fit_on(2, pretrained(kind), f"train.strategy={strategy}")

    own_class = type(MODELS[kind]())
    model, collate, losses = own_class.from_pretrained("model").train(), runner.hf.Collator("model", **FIELDS[kind]), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in [collate(RECORDS[:7]), collate(RECORDS[7:])] * 2:
        batch.setdefault("labels", batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert curve(result.run_dir) == pytest.approx(losses, abs=1e-5)

    folder = export(result.run_dir, "last", None)
    torch.testing.assert_close(
        own_class.from_pretrained(folder)(**batch).logits, model(**batch).logits, atol=1e-5, rtol=0
    )
    assert transformers.AutoTokenizer.from_pretrained(folder)("a b")["input_ids"] == [2, 3]


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp"])
def test_lora_leaves_out_the_base_resumes_and_merges(fit_on, strategy):
    config = pretrained("CausalLM")
    config["task"] |= {"lora": {"r": 2, "lora_dropout": 0.1, "fan_in_fan_out": True}, "resid_pdrop": 0.2}
    overrides = f"train.strategy={strategy}", "optimizer={name: AdamW}", "train.activation_checkpointing=GPT2Block"
    unbroken = fit_on(2, config, *overrides, "name=unbroken")
    for stop in (1, 99):
        result = fit_on(2, config, *overrides, callbacks=[toys.interrupt_at(stop)])
    assert_same_run(result.run_dir, unbroken.run_dir)
    saved = load_file(next(result.run_dir.glob("checkpoints/step-00000004/*.safetensors")))
    assert all("lora_" in name for name in saved if name.startswith("model/"))

    tokens = torch.tensor([[2, 3, 4]])
    merged, base = (
        transformers.AutoModelForCausalLM.from_pretrained(each)
        for each in (export(result.run_dir, "last", None), "model")
    )
    torch.testing.assert_close(merged(tokens).logits, runner.load_task(result.run_dir).model(tokens).logits)
    assert not torch.allclose(merged(tokens).logits, base(tokens).logits, atol=1e-3)


def test_a_pretrained_model_is_put_in_training_mode():
    seen = []
    watch = runner.on("before_step", lambda run: seen.append(all(module.training for module in run.task.modules())))
    pretrained("CausalLM")
    model = transformers.AutoModelForCausalLM.from_pretrained("model", use_kernels=False)
    batches = [{"input_ids": torch.tensor([[2, 3]]), "labels": torch.tensor([[2, 3]])}]
    runner.fit(toys.bare(train={"steps": 2}), task=runner.tasks.ModelLoss(model), train=batches, callbacks=[watch])
    assert seen == [True, True]


@pytest.mark.parametrize("form", ["table", "stream", "shuffled stream"])
def test_datasets_resume_exactly(fit_on, form):
    config = pretrained("CausalLM")
    config["data"] |= {"batch_size": 4, "shuffle": True}
    config["train"] |= {"epochs": None, "steps": 10}

    def fit(processes, *overrides, stop=99):
        data = datasets.Dataset.from_list(RECORDS)
        data = data if form == "table" else data.to_iterable_dataset(num_shards=2)
        data = data.shuffle(seed=0, buffer_size=5) if form == "shuffled stream" else data
        return fit_on(processes, config, *overrides, train=data, callbacks=[toys.interrupt_at(stop)]).run_dir

    for stop in (2, 4, 5, 99):
        fit(2, stop=stop)
    assert_same_run("runs/run", fit(2, "name=unbroken"))
    assert_close(weights(fit(1, "name=alone")), weights("runs/run"))
