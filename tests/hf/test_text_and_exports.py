"""The text that is learned is the text in the file, and the export is the model that was validated."""

import json
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import runner
from runner.datasets import Text
from runner.hf import CausalLM, Chat, Collator
from runner.tools.export import export
from tests.support import toys
from tests.support.language_models import CHAT_ML, SIZES, save_model, save_tokenizer
from tests.support.runs import curve

FULL = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if think %}{{ m.reasoning_content }}{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments.at }}){% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Yes"}
CALL = {"name": "look", "arguments": {"at": "sky"}}
TOOL = {"name": "look", "parameters": {}}


def write(records, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def marked(record, template=FULL, **options):
    """A record's text, with its labelled stretches between stars."""
    (sample,) = Chat(write([record]), save_tokenizer(template), **options)
    decode = transformers.AutoTokenizer.from_pretrained("tokenizer").decode
    text = "".join(
        f"*{decode(token)}*" if label >= 0 else decode(token) for token, label in zip(*sample.values(), strict=True)
    )
    return text.replace("**", "")


def after_hi(*messages, **more):
    return {"messages": [USER, *messages], **more}


def sharegpt(*turns, **more):
    return {"conversations": [{"from": role, "value": text} for role, text in (("human", "Hi"), *turns)], **more}


@pytest.mark.parametrize(
    "record",
    [
        sharegpt(
            ("function_call", json.dumps(CALL)), ("observation", "Blue"), ("gpt", "Yes"), tools=json.dumps([TOOL])
        ),
        after_hi(
            {"role": "tool_call", "content": json.dumps([CALL])},
            {"role": "tool_response", "content": "Blue"},
            ANSWER,
            tools=[json.dumps(TOOL)],
        ),
        after_hi(
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {"at": "sky"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"text": "Blue"}]}]},
            {"role": "assistant", "content": [{"type": "text", "value": "Y"}, {"type": "output_text", "text": "es"}]},
            functions=[TOOL],
        ),
    ],
    ids=["LLaMA-Factory", "ms-swift", "parts"],
)
def test_other_spellings_of_tool_calls_give_the_same_text(record):
    assert marked(record) == "look[user]Hi</s>[assistant]*look(sky)</s>*[tool]Blue</s>[assistant]*Yes</s>*"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        *(
            (after_hi(ANSWER | {flag: False}, USER, ANSWER), "[assistant]Yes</s>[user]Hi</s>[assistant]*Yes</s>*")
            for flag in ("train", "training", "loss", "loss_weight")
        ),
        (after_hi(ANSWER | {"thinking": "Hm"}, chat_template_kwargs={"think": True}), "[assistant]*HmYes</s>*"),
        ({"question": "Why?", "context": "Rain", "answer": "Yes"}, "[user]Why?\n\nRain</s>[assistant]*Yes</s>*"),
        ({"system_prompt": "Be", "question": "Q", "response": "A"}, "[system]Be</s>[user]Q</s>[assistant]*A</s>*"),
    ],
)
def test_a_field_that_says_what_to_learn_or_adds_to_the_prompt_counts(record, expected):
    assert marked(record).endswith(expected)


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (after_hi(ANSWER, chosen="A", rejected="B"), "chosen"),
        (after_hi(ANSWER, label=False), "label"),
        (after_hi(ANSWER, kto_tag=False), "kto_tag"),
        (after_hi(ANSWER | {"weight": 0.5}), "weight"),
        (after_hi(ANSWER | {"train_detail": [{"begin_offset": 0}]}), "train_detail"),
        (after_hi(ANSWER | {"reasoning_content": "Hm"}), "reasoning_content"),
        ({"messages": [USER | {"train": True}, ANSWER]}, "train"),
        (after_hi(ANSWER, images=["a.png"]), "images"),
        (after_hi(ANSWER, tools=[TOOL]), "tools"),
        (after_hi(ANSWER, documents=[{"text": "Rain"}]), "documents"),
        ({"question": "Hi", "choices": ["a", "b"], "answer": "Yes"}, "choices"),
        ({"prompt": "Hi", "answer": "Yes", "response": "Yes, since it rains"}, "response"),
    ],
)
def test_one_that_cannot_count_is_refused_by_name_until_it_is_dropped(record, field):
    with pytest.raises(runner.InputError, match=rf"data.jsonl:1: .*\b{field}\b"):
        marked(record, CHAT_ML)
    assert marked(record, CHAT_ML, drop=field).endswith("assistant\n*Yes<|im_end|>*\n")


@pytest.mark.parametrize("record", [{"prompt": "Hi", "answer": " "}, after_hi(), after_hi(ANSWER | {"content": ""})])
def test_a_missing_answer_is_refused_by_line(record):
    with pytest.raises(runner.InputError, match=r"data.jsonl:2: .*answer"):
        Chat(write([after_hi(ANSWER), record]), save_tokenizer())


def test_a_file_may_be_one_indented_record():
    Path("one.json").write_text(json.dumps(after_hi(ANSWER), indent=2))
    assert len(Chat("one.json", save_tokenizer())) == 1


def with_start_token(folder, limit=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tokenizer(folder=folder))
    processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.model_max_length = limit or tokenizer.model_max_length
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(("start", "end"), [("a", "b"), ("<s>a", "b</s>")])
def test_every_reader_begins_and_ends_a_document_once(start, end):
    tokenizer = with_start_token(save_model())
    records = [{"text": start + end}] * 2
    assert tokenizer.decode(Text(write(records), 8, tokenizer="tokenizer")[0]["input_ids"]) == "<s>ab</s>" * 2
    assert tokenizer.decode(Collator("tokenizer")(records)["input_ids"][0]) == "<s>ab</s>"
    joined = Collator("tokenizer", target="end")([{"text": start, "end": end}])
    assert tokenizer.decode(joined["input_ids"][0]) == "<s>ab</s>"


def test_nothing_is_cut_unless_a_limit_is_set_and_what_the_model_cannot_take_is_refused_by_line():
    with_start_token(save_model(), limit=4096)
    (sample,) = Chat(write([{"prompt": "x" * 3000, "answer": "y"}]), "tokenizer", pack=True)
    assert len(sample["input_ids"]) > 3000

    write([{"prompt": "x", "answer": "y"}, {"prompt": "x" * 5000, "answer": "y"}])
    assert len(Chat("data.jsonl", "tokenizer", max_length=6000)) == 2
    with pytest.raises(runner.InputError, match=r"data.jsonl:2: .* Set max_length"):
        Chat("data.jsonl", "tokenizer")
    collate = {"_target_": "runner.hf.Collator", "tokenizer": "tokenizer", "text": "prompt", "target": "answer"}
    data = {"train": {"_target_": "runner.datasets.Records", "path": "data.jsonl"}, "collate": collate, "batch_size": 1}
    with pytest.raises(runner.InputError, match=r"data.jsonl:2: .* Set max_length"):
        runner.fit(
            toys.bare(task={"_target_": "runner.hf.CausalLM", "model": "tokenizer"}, data=data, train={"steps": 1})
        )


def chat_config(answer="pong", steps=40, **task):
    chat = {
        "_target_": "runner.hf.Chat",
        "path": write([{"prompt": "ping", "answer": answer}] * 2),
        "tokenizer": "tokenizer",
    }
    return toys.bare(
        task={"_target_": "runner.hf.CausalLM", "model": "tokenizer", **task},
        data={"train": chat, "val": chat, "batch_size": 2},
        train={"steps": steps, "device": "cpu"},
        eval={"every_steps": steps},
        optimizer={"lr": 0.02},
        schedule={"name": "constant"},
    )


def test_a_new_models_export_answers_at_length_and_stops_as_in_validation():
    """Its class's end token is 2, which is this tokenizer's `!`."""
    save_tokenizer()
    answer = "!" + "".join(map(chr, range(40, 115)))
    settings = {"_target_": "transformers.LlamaConfig", "vocab_size": 272, "num_hidden_layers": 1, **SIZES}
    model = {"_target_": "transformers.LlamaForCausalLM", "config": settings}
    result = runner.fit(chat_config(answer, model=model, generate={"metrics": ["exact_match"], "min_new_tokens": 2}))
    assert result.metrics["val/exact_match"] == 1

    folder = export(result.run_dir, "last", None)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [USER | {"content": "ping"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(**prompt)[0]).endswith(f"assistant\n{answer}<|im_end|>")
    assert (model.config.eos_token_id, model.generation_config.min_new_tokens) == (0, 2)


def test_a_model_that_samples_is_exported_greedy_only_if_validation_was():
    save_model(folder=save_tokenizer())
    transformers.GenerationConfig(do_sample=True, temperature=0.7).save_pretrained("tokenizer")
    for name, generate, expected in (("greedy", {"max_new_tokens": 3}, (False, None)), ("own", None, (True, 0.7))):
        result = runner.fit(chat_config(steps=1, generate=generate) | {"name": name})
        exported = transformers.GenerationConfig.from_pretrained(export(result.run_dir, "last", None))
        assert (exported.do_sample, exported.temperature) == expected


@pytest.mark.parametrize(
    "lora",
    [
        {"init_lora_weights": "pissa_niter_1", "use_rslora": True},
        {"init_lora_weights": "olora", "rank_pattern": {"q_proj": 4}, "modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa", "use_dora": True},
        {"init_lora_weights": False},
    ],
    ids=str,
)
def test_an_exported_adapter_gives_the_runs_loss_in_peft_and_as_the_next_runs_model(lora):
    save_model(folder=save_tokenizer(), initializer_range=0.3)
    result = runner.fit(chat_config(steps=2, lora={"r": 2, "target_modules": ["q_proj", "up_proj"], **lora}))
    export(result.run_dir, "last", Path("adapter"), adapter=True)
    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    batch = Collator("tokenizer")(list(Chat("data.jsonl", "tokenizer")))
    assert model(**batch).loss.item() == pytest.approx(result.metrics["val/loss"], abs=1e-4)

    next_run = runner.fit(chat_config(steps=2, model="adapter") | {"name": "next"})
    assert curve(next_run.run_dir)[0] == pytest.approx(result.metrics["val/loss"], abs=1e-4)
    with pytest.raises(runner.InputError, match="adapter with r="):
        CausalLM("adapter", lora={"r": 16})


class WithTeacher(CausalLM):
    save_frozen = False

    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.teacher = transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)

    def forward(self, batch):
        return self.model(**batch).loss + 0 * self.teacher(**batch).loss

    def after_eval(self, run):
        run.log({"val/own": 1})


def test_a_subclass_with_its_own_forward_keeps_generation_its_save_frozen_and_the_export():
    save_model(folder=save_tokenizer())
    result = runner.fit(chat_config(generate={"metrics": ["exact_match"]}, _target_=f"{__name__}.WithTeacher"))
    assert result.metrics["val/exact_match"] == result.metrics["val/own"] == 1
    assert "Generated: pong\n" in Path(result.run_dir, "media/samples/step-00000040.txt").read_text()
    assert not [name for name in load_file(result.run_dir / "model.safetensors") if "teacher" in name]
    transformers.AutoModelForCausalLM.from_pretrained(export(result.run_dir, "last", None))


@pytest.mark.slow
def test_such_a_subclass_is_told_that_it_cannot_have_its_rows_split(fit_on):
    save_model(folder=save_tokenizer())
    with pytest.raises(runner.InputError, match="Call super"):
        fit_on(2, chat_config(_target_=f"{__name__}.WithTeacher"), "train.parallel.context=2")


# Mixtures of experts


def mixture_config(name, **task):
    save_model("Mixtral", save_tokenizer(), initializer_range=0.3, num_local_experts=4, router_aux_loss_coef=0.5)
    config = chat_config(steps=2, output_router_logits=True, **task) | {"name": name}
    write(
        [{"prompt": letter * (1 + 3 * number), "answer": "no" * (4 - number)} for number, letter in enumerate("abcd")]
    )
    config["data"]["batch_size"] = 4
    return config | {"optimizer": {"name": "SGD", "lr": 0.1}}


def test_a_mixtures_two_losses_are_transformers_own_for_each_document_however_those_are_batched():
    generate = {"max_new_tokens": 2, "metrics": ["exact_match"]}
    apart = runner.fit(mixture_config("apart", generate=generate), overrides=["data.micro_batch_size=1"])
    padded = runner.fit(mixture_config("padded"))
    packed = runner.fit(mixture_config("packed"), overrides=["data.train.pack=true", "data.val.pack=true"])

    model = transformers.AutoModelForCausalLM.from_pretrained(export(apart.run_dir, "last", None))
    terms = []
    for sample in Chat("data.jsonl", "tokenizer"):
        output = model(sample["input_ids"][None], labels=sample["labels"][None], output_router_logits=True)
        terms += [[output.loss.item() - 0.5 * output.aux_loss.item(), output.aux_loss.item()]] * sum(
            sample["labels"] >= 0
        )
    expected = torch.tensor(terms).mean(0).tolist()
    for result in (apart, padded, packed):
        assert [result.metrics["val/loss"], result.metrics["val/router_loss"]] == pytest.approx(expected, abs=1e-4)
        assert curve(result.run_dir) == pytest.approx(curve(apart.run_dir), abs=1e-4)


def test_grouped_experts_count_as_many_flops_as_a_loop_over_them():
    flops = []
    for implementation in ("eager", "grouped_mm"):
        config = mixture_config(implementation, experts_implementation=implementation)
        metrics = runner.fit(config, overrides=["log.peak_tflops=1"]).metrics
        flops.append(metrics["perf/mfu"] / metrics["perf/tokens_per_second"])
    assert flops[1] == pytest.approx(flops[0], rel=1e-3)


def test_grouped_experts_run_in_bf16_as_other_layers_do():
    types = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            types.update([args[1].dtype] if "grouped_mm" in str(operator) else [])
            return operator(*args, **(kwargs or {}))

    with Watch():
        runner.fit(mixture_config("run"), overrides=["train.precision=bf16"])
    assert types == {torch.bfloat16}
