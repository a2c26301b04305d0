"""Which tokens of a conversation have labels, and that packing changes nothing else."""

import itertools
import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.hf import CausalLM, Chat, Collator
from runner.hf.packing import pack
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.language_models import CHAT_ML, causal_lm, save_model, save_tokenizer
from tests.support.runs import written

TURNS = [("system", "Be brief."), ("user", "blue or red?"), ("assistant", "blue"), ("user", "Why blue?")]
MESSAGES = [{"role": role, "content": text} for role, text in [*TURNS, ("assistant", "dunno é")]]


def each(body, prompt="", start=""):
    return f"{start}{{% for m in messages %}}{body}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


def by_role(assistant, other):
    return f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{other}{{% endif %}}"


HEADER = "<|start_header_id|>%s<|end_header_id|>\n\n"
SHAPES = {  # a template in the shape of that family's, its special tokens, and what must have labels
    "qwen and smollm": (CHAT_ML, ["<|im_start|>", "<|im_end|>"], ["blue<|im_end|>", "dunno é<|im_end|>"]),
    "llama 3": (
        each(HEADER % "{{ m.role }}" + "{{ m.content | trim }}<|eot_id|>", HEADER % "assistant", "{{ bos_token }}"),
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        ["blue<|eot_id|>", "dunno é<|eot_id|>"],
    ),
    "llama 2": (
        each(by_role(" {{ m.content }} {{ eos_token }}", "{{ bos_token }}[INST] {{ m.content }} [/INST]")),
        [],
        [" blue </s>", " dunno é </s>"],
    ),
    "mistral, with the system's words in the last prompt": (
        "{{ bos_token }}{% for m in messages[1:] if messages[0].role == 'system' %}"
        + by_role("{{ m.content }}</s>", "[INST]{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}[/INST]")
        + "{% else %}"
        + each(by_role("{{ m.content }}</s>", "[INST]{{ m.content }}[/INST]"))
        + "{% endfor %}",
        ["[INST]", "[/INST]"],
        ["blue</s>", "dunno é</s>"],
    ),
    "gemma": (
        each(
            "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content | trim }}<end_of_turn>\n",
            "<start_of_turn>model\n",
        ),
        ["<start_of_turn>", "<end_of_turn>"],
        ["blue<end_of_turn>", "dunno é<end_of_turn>"],
    ),
    "phi 3": (
        each("<|{{ m.role }}|>\n{{ m.content }}<|end|>\n", "<|assistant|>\n{% else %}{{ eos_token }}"),
        ["<|user|>", "<|assistant|>", "<|system|>", "<|end|>"],
        ["blue<|end|>", "dunno é<|end|>"],
    ),
    "qwen 3, which thinks in its last turn": (
        CHAT_ML.replace(
            "{{ m.content }}", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        ),
        ["<|im_start|>", "<|im_end|>"],
        ["blue<|im_end|>", "<think></think>dunno é<|im_end|>"],
    ),
    "command r7b, whose turns end with two tokens": (
        each("<|turn|>" + by_role("<|say|>{{ m.content }}<|said|>", "{{ m.content }}") + "</s>", "<|turn|><|say|>"),
        ["<|turn|>", "<|say|>", "<|said|>"],
        ["blue<|said|></s>", "dunno é<|said|></s>"],
    ),
    "one that always opens another turn": (
        each("<|turn|>{{ m.role }}:{{ m.content }}</s>") + "<|turn|>assistant:",
        ["<|turn|>"],
        ["blue</s>", "dunno é</s>"],
    ),
    "with generation marks": (
        each(by_role("A:{% generation %}{{ m.content }}</s>{% endgeneration %}", "U:{{ m.content }}"), "A:"),
        [],
        ["blue</s>", "dunno é</s>"],
    ),
}


def saved(records, path="chats.jsonl"):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def labelled(sample):
    decode = transformers.AutoTokenizer.from_pretrained("tokenizer").decode
    runs = itertools.groupby(sample["labels"].tolist(), lambda label: label != -100)
    return [decode(list(run)) for has_labels, run in runs if has_labels]


def chats(count, longest=30):
    draw = random.Random(0)
    return [{"prompt": f"q{n}", "completion": "ab" * draw.randint(1, longest)} for n in range(count)]


@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_assistants_words_and_their_end_have_labels(shape):
    template, special, expected = SHAPES[shape]
    (sample,) = Chat(saved([{"messages": MESSAGES}]), save_tokenizer(template, special))
    assert labelled(sample) == expected
    whole = transformers.AutoTokenizer.from_pretrained("tokenizer").apply_chat_template(MESSAGES, return_dict=True)
    assert sample["input_ids"].tolist() == whole["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (each("{{ m.role }}: {{ m.content }}\n"), "would not learn to stop"),
        (each("{{ m.content | upper }}</s>"), "leaves out or rewrites"),
        (each("{{ m.content.split(' ')[-1] }}</s>"), "leaves out or rewrites the last answer's word 'Mango'"),
        (each("{{ m.content }}{{ m.content }}</s>"), "repeats"),
        (
            each("{{ raise_exception('No system role') if m.role == 'system' }}{{ m.content }}</s>"),
            "jsonl:1.*No system",
        ),
    ],
)
def test_a_template_that_cannot_be_trusted_is_refused(template, message):
    with pytest.raises(runner.InputError, match=message):
        Chat(saved([{"messages": MESSAGES}]), save_tokenizer(template))


def test_a_template_that_prints_the_date_gets_a_fixed_one():
    template = "\n{{ strftime_now('%-d %b %Y, %H:%M') if strftime_now is defined }}" + CHAT_ML
    (sample,) = Chat(saved([{"messages": MESSAGES}]), save_tokenizer(template))
    assert labelled({"labels": sample["input_ids"]})[0].startswith("\n1 Jan 2025, 00:00<|im_start|>system")


CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
RESULT_IN_THE_SAME_TURN = each(
    "{% if m.tool_calls %}<|im_start|>assistant\n" + CALLS + "{% endfor %}<|result|>"
    "{% if loop.nextitem %}{{ loop.nextitem.content }}<|im_end|>{% endif %}"
    "{% elif m.role != 'tool' %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endif %}",
    "<|im_start|>assistant\n",
)


def with_a_call(call):
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "it is red"}]
    return saved([{"messages": [MESSAGES[1], *turns, MESSAGES[2]]}])


@pytest.mark.parametrize("arguments", [{"at": "sky"}, '{"at": "sky"}'])
@pytest.mark.parametrize(
    ("template", "end"),
    [
        (CHAT_ML.replace("{{ m.content }}", "{{ m.content }}" + CALLS + "{% endfor %}"), "<|im_end|>"),
        (RESULT_IN_THE_SAME_TURN, "<|result|>"),
    ],
)
def test_a_tool_call_has_labels_and_its_result_has_none(template, end, arguments):
    path = with_a_call({"type": "function", "function": {"name": "look", "arguments": arguments}})
    (sample,) = Chat(path, save_tokenizer(template, ["<|im_start|>", "<|im_end|>", "<|result|>"]))
    assert labelled(sample) == ['look{"at": "sky"}' + end, "blue<|im_end|>"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ({"name": "look", "arguments": "{}"}, "leaves out an answer's tool calls"),
        ({"name": "look", "arguments": "{at"}, "arguments in messages is not JSON"),
        ({"arguments": "{}"}, "has no name"),
    ],
)
def test_a_tool_call_that_cannot_be_learned_is_refused(function, message):
    with pytest.raises(runner.InputError, match=f"jsonl:1: .*{message}"):
        Chat(with_a_call({"function": function}), save_tokenizer())


def test_the_usual_shapes_of_a_record_are_one_conversation():
    turns = [{"role": "user", "content": "Add\n\n1 1"}, {"role": "assistant", "content": "2"}]
    records = [
        {"messages": turns},
        {"conversations": [{"from": "human", "value": "Add\n\n1 1"}, {"from": "gpt", "value": "2"}]},
        {"instruction": "Add", "input": "1 1", "output": 2},
        {"question": "Add\n\n1 1", "answer": "2"},
        {"prompt": turns[:1], "completion": turns[1:]},
    ]
    samples = list(Chat(saved(records), save_tokenizer()))
    assert len(samples) == 5
    assert {str(sample) for sample in samples} == {str(samples[0])}
    assert labelled(samples[0]) == ["2<|im_end|>"]
    with pytest.raises(runner.InputError, match=r"other\.jsonl:2: this record has neither.*problem"):
        Chat(saved([records[0], {"problem": "a", "solution": "b"}], "other.jsonl"), "tokenizer")


def test_cut_and_unlabelled_conversations_are_counted_and_a_mask_can_be_seen():
    records = [{"prompt": "a", "answer": "b"}, {"prompt": "a", "answer": "b" * 99}, {"prompt": "a" * 99, "answer": "b"}]
    chat = {"_target_": "runner.hf.Chat", "path": saved(records), "tokenizer": save_tokenizer(), "max_length": 40}
    config = toys.bare(task={"_target_": "runner.hf.CausalLM", "model": "tokenizer"}, train={"steps": 1})
    output = lockstep("prepare", written(config | {"data": {"train": chat, "batch_size": 2}}), "--show", 1)
    assert "2 were cut at 40 tokens. 1 were left out" in " ".join(output.split())
    assert "<|im_start|>assistant\n[[b<|im_end|>]]" in output


@given(st.lists(st.integers(1, 50), max_size=60))
def test_packing_keeps_each_document_whole_and_once(lengths):
    rows = pack(lengths, 50)
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[number] for number in row) <= 50 for row in rows)


def test_chats_of_mixed_length_fill_their_rows():
    data = Chat(saved(chats(600, longest=120)), save_tokenizer(), max_length=512, pack=True)
    assert sum(len(sample["input_ids"]) for sample in data) >= 0.97 * 512 * len(data)


@pytest.mark.parametrize(("family", "attention"), [("Llama", "sdpa"), ("Qwen2", "eager"), ("Mistral", "sdpa")])
def test_the_packed_loss_and_gradients_are_the_unpacked_ones(family, attention):
    path, collate = saved(chats(9)), Collator(save_tokenizer())
    task = CausalLM(save_model(family), attn_implementation=attention)
    packed = collate(list(Chat(path, "tokenizer", 200, pack=True)))
    assert 1 < len(packed["input_ids"]) < 9
    apart = collate(list(Chat(path, "tokenizer", 200)))
    ours, theirs = task(packed), task.model(**apart).loss
    assert task.weight(packed) == (apart["labels"] != -100).sum()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(task.parameters())) for loss in (ours, theirs)))


@pytest.mark.parametrize(("family", "settings"), [("Mamba", {}), ("Mpt", {}), ("Lfm2", {"full_attn_idxs": [1]})])
def test_a_model_that_lets_packed_documents_mix_is_refused(family, settings):
    data, task = Chat(saved(chats(9)), save_tokenizer(), 200, pack=True), causal_lm(family, words=272, **settings)
    with pytest.raises(runner.InputError, match="lets packed documents see each other"):
        runner.fit(toys.bare(data={"batch_size": 2}, train={"steps": 1}), task=task, train=data)


def test_the_collator_joins_a_prompt_and_its_answer_and_names_what_it_leaves_out(capsys):
    collate = Collator(save_model(folder=save_tokenizer()), target="answer", keep="score")
    batch = collate(
        [{"text": "1+1=", "answer": "2", "score": 0.5, "id": 1}, {"text": "?", "answer": "no", "score": 1.0}]
    )
    assert [labelled({"labels": row}) for row in batch["labels"]] == [["2</s>"], ["no</s>"]]
    assert collate.tokenizer.decode(batch["input_ids"][0]) == "1+1=2</s>"
    assert batch["score"].tolist() == [0.5, 1.0]
    assert "leaves out the field id" in capsys.readouterr().err
