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
