"""Small `transformers` models with random weights, and tokens for them."""

import torch

import runner

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def causal_lm(family="Llama", layers=2, words=64, lora=None, **settings):
    import transformers

    torch.manual_seed(0)
    settings = {"num_hidden_layers": layers, "vocab_size": words, "pad_token_id": 0, **SIZES, **settings}
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**settings))
    return runner.hf.CausalLM(model, lora=lora)


def token_rows(count, length=8, words=64):
    tokens = torch.randint(1, words, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row} for row in tokens]


def padded_rows(count, length=8, packed=False):
    """Rows with up to three tokens of padding, or with two or three documents each."""
    rows = token_rows(count, length)
    for number, row in enumerate(rows):
        if packed:
            first = 2 + number % 3
            sizes = [first, length - first] if number % 4 else [first, 2, length - first - 2]
            row["position_ids"] = torch.cat([torch.arange(size) for size in sizes])
        else:
            row["attention_mask"] = (torch.arange(length) < length - number % 4).long()
    return rows


CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tokenizer(template=CHAT_ML, special=("<|im_start|>", "<|im_end|>"), folder="tokenizer"):
    """Bytes, with a few merges that reach across the edge of a turn. It has no pad token."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", "b"), ("Ġ", "d"), ("Ċ", "Ċ"), ("e", "r")]
    words = ["</s>", "<s>", *alphabet, *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: number for number, word in enumerate(words)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    options = {"eos_token": "</s>", "bos_token": "<s>", "model_input_names": ["input_ids", "attention_mask"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **options)
    tokenizer.save_pretrained(folder)
    return folder


def save_model(family="Llama", folder="tokenizer", **settings):
    """Beside the tokenizer, as the Hub has them."""
    settings = {"pad_token_id": None, "eos_token_id": 0, "bos_token_id": 1, **settings}
    causal_lm(family, words=272, **settings).model.save_pretrained(folder)
    return folder
