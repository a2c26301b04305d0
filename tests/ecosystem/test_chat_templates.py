"""Real models' chat templates, which TRL ships, each beside a variant in which TRL has marked the assistant's text."""

import importlib.util
import itertools
import re
from pathlib import Path

import pytest
import transformers

import runner
from runner.hf.conversations import Reader
from runner.hf.templates import Template
from tests.support.language_models import save_tokenizer

pytestmark = pytest.mark.ecosystem
SPECIAL = r"<[|\uff5c][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?think>"
SCHEMA = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}, "required": ["at"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": SCHEMA}}]
CALL = {"id": "call12345", "type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
WITH_TOOLS = ["gemma4", "gemma4_v10", "gptoss", "llama3_1", "llama3_2", "mistral_medium_3_5", "qwen2_5", "qwen3"]
OTHERS = ["cohere", "cohere2", "deepseekv3", "gemma3", "lfm2", "llama3", "mistral", "phi3", "phi4", "smollm2"]


def turns(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def tokenizer_with(name):
    """The models' own tokenizers are not at hand, so what looks like a special token in the template is made one."""
    text = (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    return transformers.AutoTokenizer.from_pretrained(
        save_tokenizer(text, sorted(set(re.findall(SPECIAL, text))), name)
    )


def stretches(tokenizer, tokens, mask):
    runs = itertools.groupby(zip(tokens, mask, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for has_labels, run in runs if has_labels]


def labelled(name, messages, tools=None):
    tokenizer, conversation = tokenizer_with(name), Reader().conversation({"messages": messages, "tools": tools})
    return stretches(tokenizer, *Template(tokenizer, None).encode(conversation))


@pytest.mark.parametrize("name", WITH_TOOLS + OTHERS)
def test_an_answers_labels_end_where_trls_marks_do(name):
    messages, marked = turns("Which?", "Amber.", "Why?", "Because."), tokenizer_with(f"{name}_training")
    encoded = marked.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    theirs = stretches(marked, encoded["input_ids"], encoded["assistant_masks"])
    if name == "phi3":  # its text has an end of its own after the last turn's, which TRL counts as the assistant's
        theirs[-1] = theirs[-1].removesuffix("</s>")
    for answer, our, their in zip(["Amber.", "Because."], labelled(name, messages), theirs, strict=True):
        assert "?" not in our
        assert our[our.index(answer) :] == their[their.index(answer) :].rstrip()


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_tool_call_has_labels_and_its_result_has_none(name):
    question, answer = turns("Which?", "Amber.")
    result = {"role": "tool", "name": "look", "tool_call_id": CALL["id"], "content": "Crimson"}
    call, rest = labelled(name, [question, {"role": "assistant", "tool_calls": [CALL]}, result, answer], TOOLS)
    assert re.search(r"look.*at.*sky", call, re.DOTALL)
    assert not re.search(r"Crimson|Which|\\", call + rest)
    assert "Amber." in rest


def test_a_template_that_drops_the_reasoning_is_refused_and_trls_variant_is_taken():
    messages = turns("Which?", "<think>Hmm</think>Amber.")
    with pytest.raises(runner.InputError, match="last answer's word 'Hmm'"):
        labelled("deepseek_r1_distill", messages)
    assert "Hmm</think>Amber." in labelled("deepseek_r1_distill_training", messages)[0]
