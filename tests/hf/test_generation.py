"""Generated text in validation, and exports that compute what was trained."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import runner
from runner.tools.export import export
from tests.support import toys
from tests.support.language_models import CHAT_ML, save_model, save_tokenizer
from tests.support.runs import curve, summary

PAIRS = [
    {"prompt": letter * (1 + number % 3), "answer": "yes" if number % 2 else "no"}
    for number, letter in enumerate("abcdefg")
]


def chat_config(**task):
    Path("chats.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    chat = {"_target_": "runner.hf.Chat", "path": "chats.jsonl", "tokenizer": save_tokenizer(None), "template": CHAT_ML}
    return toys.bare(
        task={"_target_": "runner.hf.CausalLM", "model": "tokenizer", **task},
        data={"train": chat | {"pack": True, "max_length": 64}, "val": chat, "batch_size": 4, "micro_batch_size": 2},
        train={"steps": 2},
        optimizer={"lr": 0.02},
        schedule={"name": "constant"},
    )


def answers(folder):
    """By transformers alone, one prompt at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for pair in PAIRS:
        turn = [{"role": "user", "content": pair["prompt"]}]
        tokens = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        ends = [0, tokenizer.convert_tokens_to_ids("<|im_end|>")]
        output = model.generate(tokens, max_new_tokens=6, eos_token_id=ends, pad_token_id=0)
        yield tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True).strip()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero3", "fsdp train.exact=true"])
def test_generation_metrics_pick_the_best_checkpoint(fit_on, layout):
    generate = {"max_new_tokens": 6, "metrics": ["exact_match", "chrf"], "samples": 2, "prompts": ["<b>hi"]}
    config = chat_config(generate=generate) | {"eval": {"every_steps": 10, "monitor": "val/exact_match", "mode": "max"}}
    save_model()
    result = fit_on(3, config, "train.steps=20", *f"train.strategy={layout}".split())
    scores, generated = curve(result.run_dir, "val/exact_match"), list(answers(export(result.run_dir, "last", None)))
    assert 0 < scores[-1] == pytest.approx(sum(map(str.__eq__, generated, [each["answer"] for each in PAIRS])) / 7)
    assert summary(result.run_dir)["best"]["value"] == pytest.approx(max(scores))
    shown = (result.run_dir / "media/samples/step-00000020.txt").read_text()
    assert f"user\na<|im_end|>\n<|im_start|>assistant\n\nGenerated: {generated[0]}\nReference: no" in shown


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
def test_an_export_of_lora_on_tied_embeddings_gives_the_trained_logits(lora):
    config, tokens = chat_config(lora=lora), torch.arange(64, 96)[None]
    save_model(tie_word_embeddings=True)
    result = runner.fit(config)
    expected, load = result.task.model.eval()(tokens).logits, transformers.AutoModelForCausalLM.from_pretrained
    assert not torch.allclose(load("tokenizer")(tokens).logits, expected, atol=1e-3)
    torch.testing.assert_close(load(export(result.run_dir, "last", Path("whole")))(tokens).logits, expected)
    adapter = export(result.run_dir, "last", Path("adapter"), adapter=True)
    assert not (adapter / "model.safetensors").exists()
    torch.testing.assert_close(peft.PeftModel.from_pretrained(load("tokenizer"), adapter)(tokens).logits, expected)
    half = load(export(result.run_dir, "last", Path("half"), dtype="bf16"))
    assert half.dtype == torch.bfloat16
    assert transformers.AutoTokenizer.from_pretrained("half").chat_template == CHAT_ML


def test_a_decoder_without_a_pad_token_classifies_and_its_export_names_the_classes():
    Path("rows.csv").write_text("text,kind\na,short\nbbbb,long\ncc,short\n")
    collate = {
        "_target_": "runner.hf.Collator",
        "tokenizer": "tokenizer",
        "label": "kind",
        "classes": ["short", "long"],
    }
    config = toys.bare(
        task={"_target_": "runner.hf.Classifier", "model": save_model(folder=save_tokenizer()), "num_labels": 2},
        data={
            "train": {"_target_": "runner.datasets.Records", "path": "rows.csv"},
            "collate": collate,
            "batch_size": 3,
        },
        train={"steps": 20},
        optimizer={"lr": 0.02},
    )
    classify = transformers.pipeline("text-classification", str(export(runner.fit(config).run_dir, "last", None)))
    assert [each["label"] for each in classify(["a", "bbbb", "cc"], batch_size=3)] == ["short", "long", "short"]
