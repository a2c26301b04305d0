"""DPO, distillation and GRPO, against plain loops over whole logits."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import runner
from runner.hf import DPO, GRPO, Collator, Distill, Pairs
from runner.tasks import losses
from runner.tools.export import export
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.language_models import SIZES, causal_lm, save_model, save_tokenizer
from tests.support.parallel import MIXTURE
from tests.support.runs import assert_close, assert_same_run, curve, lines, weights

PAIRS = [
    {"prompt": letter * (1 + number % 3), "chosen": "yes" + "!" * (number % 2), "rejected": "no" * (1 + number % 4)}
    for number, letter in enumerate("abcdefg")
]
LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"]}


def share_of_letters(record, completion):
    return sum(character.isalpha() for character in completion) / (1 + len(record["prompt"]))


def config(kind, name="run", **task):
    """Three steps of uneven micro-batches, of which the second has too few for two processes."""
    if not Path("pairs.jsonl").exists():
        Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
        save_model(folder=save_tokenizer(), eos_token_id=[0, *range(100, 140)], initializer_range=0.2)
        save_model(folder=save_tokenizer(folder="teacher"), layers=1, initializer_range=0.3)
    data = {
        "DPO": {"_target_": "runner.hf.Pairs", "tokenizer": "tokenizer"},
        "Distill": {"_target_": "runner.hf.Chat", "tokenizer": "tokenizer", "fields": ["prompt", "rejected"]},
        "GRPO": {"_target_": "runner.datasets.Records"},
    }[kind] | {"path": "pairs.jsonl"}
    own = {
        "DPO": {},
        "Distill": {"teacher": "teacher", "temperature": 2.0},
        "GRPO": {
            "reward": {"_target_": f"{__name__}.share_of_letters", "_partial_": True},
            "generations": 3,
            "generate": {"max_new_tokens": 6, "temperature": 0.8, "eos_token_id": list(range(60))},
        },
    }[kind]
    return toys.bare(
        name=name,
        task={"_target_": f"runner.hf.{kind}", "model": "tokenizer", **own, **task},
        data={"train": data, "val": data, "batch_size": 5, "micro_batch_size": 2, "shuffle": False},
        train={"steps": 3, "device": "cpu"},
        optimizer={"name": "SGD", "lr": 0.1},
        schedule={"name": "constant"},
    )


def load(folder="tokenizer"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def token_log_probabilities(model, sample, temperature=1.0):
    logits = model(sample["input_ids"][None]).logits[0, :-1] / temperature
    labels = sample["labels"][1:]
    return -functional.cross_entropy(logits, labels, reduction="none")[labels != -100]


def trained_by_hand(model, batches, loss_of):
    optimizer, curve = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        curve.append(loss.item())
    return curve, {f"model.{name}": value for name, value in model.named_parameters() if value.requires_grad}


def in_batches(samples):
    return [samples[:5], samples[5:], samples[:5]]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setitem(losses._CHUNK_ELEMENTS, "cpu", 272 * 4)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "task",
    [{}, {"reference": "teacher"}, {"lora": LORA}, {"lora": LORA | {"init_lora_weights": "pissa"}}, {"model": "saved"}],
    ids=str,
)
def test_dpo_equals_a_plain_loop_and_no_checkpoint_holds_its_reference(task):
    settings = config("DPO", **task)
    if "model" in task:
        runner.hf.CausalLM("tokenizer", lora=LORA | {"init_lora_weights": False}).export(Path("saved"), adapter=True)
    result = runner.fit(settings)

    torch.manual_seed(0)
    model = runner.hf.CausalLM(task.get("model", "tokenizer"), lora=task.get("lora")).model
    reference = load("teacher") if "reference" in task else copy.deepcopy(model)

    def margin(pair):
        chosen, rejected = (
            token_log_probabilities(model, side).sum() - token_log_probabilities(reference, side).sum().detach()
            for side in pair.values()
        )
        return 0.1 * (chosen - rejected)

    batches = in_batches(list(Pairs("pairs.jsonl", "tokenizer")))
    expected = trained_by_hand(
        model, batches, lambda batch: -functional.logsigmoid(torch.stack([*map(margin, batch)])).mean()
    )
    assert curve(result.run_dir) == pytest.approx(expected[0], abs=1e-5)
    assert_close(weights(result.run_dir), expected[1])
    assert (result.task.reference is None) == ("lora" in task or "model" in task)

    export(result.run_dir, "last", Path("out"))
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(load("out")(tokens).logits, model(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("small_chunks")
def test_distillation_equals_a_plain_loop_and_no_checkpoint_holds_its_teacher():
    result = runner.fit(config("Distill"))
    model, teacher = load(), load("teacher")

    def divergences(sample):
        given, wanted = (each(sample["input_ids"][None]).logits[0, :-1] / 2 for each in (model, teacher))
        by_token = functional.kl_div(given.log_softmax(1), wanted.softmax(1).detach(), reduction="none").sum(1)
        return 4 * by_token[sample["labels"][1:] != -100]

    batches = in_batches(list(runner.hf.Chat("pairs.jsonl", "tokenizer", fields=["prompt", "rejected"])))
    expected = trained_by_hand(model, batches, lambda batch: torch.cat([*map(divergences, batch)]).mean())
    assert curve(result.run_dir) == pytest.approx(expected[0], abs=1e-5)
    assert_close(weights(result.run_dir), expected[1])
    saved = [name for file in result.run_dir.glob("checkpoints/*/*.safetensors") for name in load_file(file)]
    assert saved and not [name for name in saved if "teacher" in name]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("beta", [0, 0.5])
def test_grpo_equals_a_plain_loop_on_the_same_answers(beta, monkeypatch):
    sampled = []
    sample = GRPO._answer

    def noted(task, batch, count):
        result = sample(task, batch, count)
        if task.training and torch.is_grad_enabled():
            sampled.extend(zip(*result, strict=True))
        return result

    monkeypatch.setattr(GRPO, "_answer", noted)
    result = runner.fit(config("GRPO", beta=beta))
    model, reference = load(), load()

    def loss_of(answers):
        rewards = torch.tensor([completion.reward for _, _, completion in answers]).view(-1, 3)
        advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        terms = []
        for (prompt, answer, _), advantage in zip(answers, advantages, strict=True):
            row = {"input_ids": torch.tensor(prompt + answer), "labels": torch.tensor([-100] * len(prompt) + answer)}
            given = token_log_probabilities(model, row, 0.8)
            gap = token_log_probabilities(reference, row, 0.8).detach() - given
            terms.append((given - given.detach()).exp() * (beta * (gap.exp() - gap - 1) - advantage))
        return torch.cat(terms).mean()

    batches = [sampled[:15], sampled[15:21], sampled[21:]]
    expected = trained_by_hand(model, batches, loss_of)
    assert len({len(answer) for _, answer, _ in sampled}) > 2
    assert curve(result.run_dir) == pytest.approx(expected[0], abs=1e-5)
    assert_close(weights(result.run_dir), expected[1])
    for name, value_of in (("reward", lambda each: each[2].reward), ("length", lambda each: len(each[1]))):
        means = [sum(map(value_of, batch)) / len(batch) for batch in batches]
        assert curve(result.run_dir, f"train/{name}") == pytest.approx(means)
    assert result.metrics["val/loss"] == pytest.approx(-result.metrics["val/reward"])
    assert repr(sampled[0][2].text) in Path(result.run_dir, "media/completions/step-00000001.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "Distill", "GRPO"])
@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
def test_an_exact_run_has_one_fingerprint_on_one_process_and_on_two_through_a_resume_under_fsdp(fit_on, kind, lora):
    task = {"lora": lora} | ({"beta": 0.1} if kind == "GRPO" else {})
    common = ["train.exact=true", "train.activation_checkpointing=LlamaDecoderLayer", "train.precision=bf16"]
    fit_on(2, config(kind, **task), *common, callbacks=[toys.interrupt_at(1)])
    resumed = fit_on(2, config(kind, **task), *common, "train.strategy=fsdp")
    assert_same_run(resumed.run_dir, runner.fit(config(kind, "one", **task), overrides=common).run_dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, f"train.strategy={strategy}") for kind in ("DPO", "Distill", "GRPO") for strategy in ("ddp", "fsdp")),
        ("DPO", "train.strategy=zero3"),
        ("DPO", "train.parallel.tensor=2"),
        ("Distill", "train.parallel.tensor=2"),
    ],
)
def test_two_processes_give_the_weights_of_one(on, kind, layout):
    settings = config(kind)

    def fit():
        losses._CHUNK_ELEMENTS["cpu"], usual = 272 * 4, losses._CHUNK_ELEMENTS["cpu"]
        try:
            runner.fit(settings, overrides=[layout])
        finally:
            losses._CHUNK_ELEMENTS["cpu"] = usual

    on(2, fit)
    assert_close(weights("runs/run"), weights(runner.fit(config(kind, "one")).run_dir))


@pytest.mark.slow
def test_the_references_experts_are_split_too(fit_on):
    def count_experts(run):
        assert len(run.task.reference.model.layers[0].mlp.experts.down_proj) == 2

    settings = config("DPO", model=save_model("Qwen3Moe", save_tokenizer(folder="moe"), **MIXTURE))
    split = fit_on(2, settings, "train.parallel.expert=2", callbacks=[runner.on("before_run", count_experts)])
    assert_close(weights(split.run_dir), weights(runner.fit(settings | {"name": "one"}).run_dir))


def test_fp8_leaves_both_models_output_layers_alone():
    def note(run):
        for model in (run.task.model, run.task.reference):
            kinds.append([type(layer).__name__ for layer in (model.model.layers[0].mlp.up_proj, model.lm_head)])

    kinds = []
    overrides = ["train.precision=fp8", "train.steps=1"]
    runner.fit(config("DPO"), overrides=overrides, callbacks=[runner.on("before_step", note)])
    assert kinds == [["Float8Linear", "Linear"]] * 2


@pytest.mark.slow
def test_a_replay_shows_a_steps_answers_and_rewards():
    result = runner.fit(config("GRPO"), overrides=["train.exact=true", "checkpoint.keep_best=0"])
    logged = Path(result.run_dir, "media/completions/step-00000002.txt").read_text()
    output = lockstep("replay", result.run_dir, "--step", 2)
    assert "bit for bit" in output
    assert logged in output


def test_grpo_reads_the_prompts_of_chat_with_their_records_at_the_default_micro_batch_size(fit_on):
    prompts = {"_target_": "runner.hf.Chat", "path": "pairs.jsonl", "tokenizer": "tokenizer", "prompts": True}
    records = fit_on(2, config("GRPO", "records"), "data.micro_batch_size=null")
    settings = config("GRPO")
    settings["data"] |= {"train": prompts, "val": prompts, "micro_batch_size": None}
    assert lines(fit_on(2, settings).run_dir) == lines(records.run_dir)


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Granite"])
def test_no_task_makes_more_logits_at_a_time_than_a_chunk(family, small_chunks, monkeypatch):
    settings = {"Granite": {"logits_scaling": 4.0}, "Gemma2": {"final_logit_softcapping": 0.1}}.get(family, {})
    model = causal_lm(family, words=272, **settings).model
    tokens = torch.randint(272, (2, 20))
    expected = model(tokens, labels=tokens).loss
    sizes = []
    linear = functional.linear

    def noted(hidden, weight, *others):
        sizes.extend([hidden.shape[:-1].numel()] * (len(weight) == 272))
        return linear(hidden, weight, *others)

    monkeypatch.setattr(functional, "linear", noted)
    side = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    DPO(model)({"chosen": side, "rejected": side})["loss"].backward()
    outputs = Distill(model, copy.deepcopy(model))(side)
    outputs["loss"].backward()
    assert max(sizes) <= 4
    torch.testing.assert_close([outputs["cross_entropy"], runner.hf.CausalLM(model)(side)], [expected] * 2)


def test_grpo_samples_and_exports_without_the_models_own_settings():
    plain = runner.fit(config("GRPO", "plain"))
    own = {"num_beams": 4, "length_penalty": 2.0, "do_sample": True, "typical_p": 0.01}
    transformers.GenerationConfig.from_pretrained("tokenizer", **own).save_pretrained("tokenizer")
    result = runner.fit(config("GRPO"))
    assert_same_run(result.run_dir, plain.run_dir)
    assert 0 < curve(result.run_dir, "train/unfinished")[0] < 0.6  # the settings' 60 end tokens count
    exported = load(export(result.run_dir, "last", None)).generation_config
    assert (exported.num_beams, exported.do_sample) == (1, False)


def test_dpo_begins_at_its_reference_whatever_the_models_dropout():
    settings = config("DPO", model=save_model(folder=save_tokenizer(folder="noisy"), attention_dropout=0.5))
    assert curve(runner.fit(settings).run_dir, "train/margin")[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_model_that_comes_without_a_tokenizer_is_exported_without_one(family):
    runner.hf.CausalLM(save_model(family, "bare", eos_token_id=7)).export(Path("out"))
    assert load("out").generation_config.eos_token_id == 7
    assert not list(Path("out").glob("tokenizer*"))


def test_chats_in_shards_give_the_export_their_end_token():
    settings = config("Distill")
    settings["data"] = {"train": {"_target_": "runner.Shards", "streams": [settings["data"]["train"]]}, "batch_size": 2}
    exported = export(runner.fit(settings).run_dir, "last", None)
    assert Collator("tokenizer").tokenizer.vocab["<|im_end|>"] in load(exported).generation_config.eos_token_id


UNTRAINED = {
    "_target_": "transformers.LlamaForCausalLM",
    "config": {"_target_": "transformers.LlamaConfig", "vocab_size": 272, "num_hidden_layers": 1, **SIZES},
}
FROM_OTHER_WEIGHTS = [f"task.lora={LORA}", "train.init_from=other", "train.init_skip=['lora_*', teacher]"]


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("DPO", ["task={_target_: runner.hf.CausalLM, model: tokenizer}"], "cannot learn from runner.hf.Pairs"),
        ("Distill", ["task={_target_: runner.hf.DPO, model: tokenizer}"], "Read the data with runner.hf.Pairs"),
        ("DPO", ["task.beta=0"], "task.beta is 0"),
        ("DPO", ["train.init_from=tokenizer/model.safetensors"], "name the reference"),
        ("Distill", ["task.teacher=other"], "task.teacher has another vocabulary"),
        ("Distill", [f"task.model={UNTRAINED}", "task.teacher=other"], "task.teacher has another vocabulary"),
        ("Distill", [*FROM_OTHER_WEIGHTS, "task.lora.use_dora=true"], "name them as task.model"),
        ("Distill", [*FROM_OTHER_WEIGHTS, "task.lora.init_lora_weights=pissa"], "name them as task.model"),
        ("GRPO", ["task.generations=1"], "2 or more"),
        ("GRPO", ["task.generate.stop_strings=[a]"], "Give tokens as eos_token_id"),
        ("GRPO", ["task.reward={_target_: builtins.print, _partial_: true}"], "task.reward returned None"),
        ("GRPO", ["data.train={_target_: runner.datasets.Records, path: bad.jsonl}"], "bad.jsonl:2: this record has"),
    ],
)
def test_what_does_not_fit_is_refused(kind, overrides, message):
    settings = config(kind)
    save_model(folder=save_tokenizer(special=["<other>"], folder="other"))
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"title": "b"}\n')
    with pytest.raises(runner.InputError, match=message):
        runner.fit(settings, overrides=overrides)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SHAREGPT = {"chosen": {"from": "gpt", "value": "Yes"}, "rejected": {"from": "gpt", "value": "No"}}
WHOLE = {"chosen": [user("Hi"), assistant("Yes")], "rejected": [user("Hi"), assistant("No")]}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("Hi")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]},
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        WHOLE,
        WHOLE | {"prompt": "Hi", "messages": WHOLE["chosen"], "score_chosen": 8},
        {"conversations": [{"from": "human", "value": "Hi"}], **SHAREGPT},
        {"instruction": "Hi", "input": "", "chosen": "Yes", "rejected": "No"},
        {"messages": [user("Hi")], "chosen": assistant("Yes"), "rejected": assistant("No")},
        {"system": "", "question": "Hi", "chosen": "Yes", "rejected": "No"},
        {"instruction": "Hi", "chosen_response": "Yes", "rejected_response": "No"},
        {"query": "Hi", "chosen": "Yes", "rejected": "No"},
        {"context": "Hi", "chosen": "Yes", "rejected": "No"},
        {"messages": WHOLE["chosen"], "chosen": assistant("Yes"), "rejected": assistant("No")},
        {"prompt": "Hi", **{side: json.dumps(messages) for side, messages in WHOLE.items()}},
    ],
)
def test_the_pairs_of_trl_llama_factory_and_axolotl_are_read_as_they_are(record):
    assert decoded(record) == [
        (f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{text}<|im_end|>\n", f"{text}<|im_end|>")
        for text in ("Yes", "No")
    ]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "Sky:", "chosen": " blue", "rejected": " red"}, {"template": False}),
        ({"chosen": "Sky: blue", "rejected": "Sky: red"}, {}),
    ],
)
def test_pairs_of_plain_texts_get_no_template(record, options):
    assert decoded(record, **options) == [("Sky: blue</s>", " blue</s>"), ("Sky: red</s>", " red</s>")]


def test_only_the_turns_after_the_shared_ones_are_compared_and_a_rendered_prompt_is_left_so():
    earlier = [user("A"), assistant("B"), user("C")]
    sides = decoded({"chosen": [*earlier, assistant("Yes")], "rejected": [*earlier, assistant("")]})
    assert [labelled for _, labelled in sides] == ["Yes<|im_end|>", "<|im_end|>"]
    rendered = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert decoded({"prompt": rendered, "chosen": "Yes", "rejected": "No"})[0][0] == f"{rendered}Yes</s>"


def test_no_part_of_a_pairs_prompt_is_lost():
    def prompt_of(record, **options):
        return decoded(record, **options)[0][0].rpartition("<|im_start|>assistant")[0]

    hi = "<|im_start|>user\nHi<|im_end|>\n"
    assert prompt_of({"prompt": "Hi", "chosen": "Hi", "rejected": "No"}) == hi
    assert prompt_of({"prompt": "Hi", "good": "Yes", "bad": "No"}, fields=["good", "bad"]) == hi
    system = {"role": "system", "content": "S"}
    for prompt in ([system], [system, user("Hi")]):
        assert prompt_of(WHOLE | {"prompt": prompt}) == f"<|im_start|>system\nS<|im_end|>\n{hi}"


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"prompt": "[INST] Hi [/INST]"}, "[INST] Hi [/INST]Yes</s>"),
        ({"system": "Be terse", "prompt": "[INST] Be terse. Hi [/INST]"}, "[INST] Be terse. Hi [/INST]Yes</s>"),
        ({"prompt": "Is </s> a tag?"}, "[INST] Is </s> a tag? [/INST]Yes</s>"),
    ],
)
def test_a_prompt_gets_the_template_once(record, text):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert decoded(record | {"chosen": "Yes", "rejected": "No"}, template=template)[0][0] == text
    (prompt,) = runner.hf.Chat("one.jsonl", "tokenizer", template=template, prompts=True)
    assert Collator("tokenizer").tokenizer.decode(prompt["input_ids"]) == text.removesuffix("Yes</s>")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [user("A"), assistant("B"), user("C")], "response": "D"}, r"fields: \[messages, response\]"),
        ({"messages": [user("Who?"), assistant("Bob")], "context": "Bob did it"}, "context would be left out"),
        ({"prompt": "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n", "completion": "B"}, "template already"),
    ],
)
def test_a_chat_that_would_be_misread_is_refused_by_line(record, message):
    Path("one.jsonl").write_text(json.dumps(record))
    with pytest.raises(runner.InputError, match=f"one.jsonl:1: .*{message}"):
        runner.hf.Chat("one.jsonl", save_tokenizer())


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Hi", "chosen": "Yes", "rejected": None}, "lacks chosen or rejected"),
        ({"prompt": "Hi", "chosen": " ", "rejected": "No"}, "chosen is empty"),
        ({"chosen": [assistant("Yes")], "rejected": [assistant("No")]}, "has no prompt"),
        ({"problem": "Where?", "chosen": "Paris", "rejected": "Prague"}, "has no prompt"),
        ({"prompt": [user("Hi"), assistant("Well")], "chosen": "Yes", "rejected": "No"}, "ends with an answer"),
        ({"prompt": "Hi", **{side: repr(messages) for side, messages in WHOLE.items()}}, "chosen is not JSON"),
        (WHOLE | {"context": "At noon"}, "context would be left out"),
    ],
)
def test_a_pair_that_lacks_a_part_is_refused_by_line(record, message):
    with pytest.raises(runner.InputError, match=f"one.jsonl:1: .*{message}"):
        decoded(record)


def decoded(record, **options):
    """Each side's text, and that which has labels, as the collator gives them."""
    Path("one.jsonl").write_text(json.dumps(record))
    collate = Collator(save_tokenizer())
    batch = collate(list(Pairs("one.jsonl", "tokenizer", **options)))
    decode = collate.tokenizer.decode
    return [
        (decode(side["input_ids"][side["attention_mask"] == 1]), decode(side["labels"][side["labels"] >= 0]))
        for side in batch.values()
    ]
