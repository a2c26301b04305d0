"""What `CausalLM` hands to attention, and that it learns what the model learns with its own masks."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

import runner
from tests.support import toys
from tests.support.language_models import causal_lm, padded_rows, token_rows
from tests.support.runs import curve

pytest.importorskip("transformers", reason="needs the hf extra")

ROWS = {"whole": lambda: token_rows(8), "padded": lambda: padded_rows(8), "packed": lambda: padded_rows(8, packed=True)}


def fit(task, rows, *overrides):
    config = toys.bare(data={"batch_size": 8, "micro_batch_size": 2}, train={"steps": 3}, log={"peak_tflops": 0})
    return runner.fit(config, overrides=["optimizer={name: SGD, lr: 0.5}", *overrides], task=task, train=rows).run_dir


@pytest.mark.parametrize("rows", ROWS)
def test_compiled_code_has_no_dense_mask_and_is_not_compiled_for_each_batch(device, monkeypatch, rows):
    graphs = []

    def compile_and_keep(function, options, dynamic, compile=torch.compile):
        return compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph, dynamic=dynamic)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_and_keep)
    fit(causal_lm(), ROWS[rows](), device, "train.compile=true", "train.precision=bf16")
    nodes = [node for graph in graphs for node in graph.graph.nodes if node.op == "call_function"]
    calls = [node for node in nodes if re.search("varlen_attn|scaled_dot_product_attention", str(node.target))]
    assert 2 <= len(calls) <= 4  # two layers, and one more graph once the number of documents has varied
    for call in calls:
        if rows == "packed":
            assert "varlen" in str(call.target)
        else:
            assert call.kwargs["attn_mask"] is None and call.kwargs["is_causal"]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.name())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [*ROWS, "left-padded"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {}),
        ("Mistral", {"sliding_window": 3}),
        ("Gemma3Text", {"sliding_window": 3, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}),
        ("GPT2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}),
        ("Qwen3", {"head_dim": 12}),
    ],
)
def test_the_loss_and_gradients_are_those_with_the_models_own_masks(family, settings, rows, precision):
    task = causal_lm(family, initializer_range=0.2, **settings).cuda()
    if rows == "left-padded":
        batch = {name: value.flip(1) for name, value in default_collate(padded_rows(8)).items()}
    else:
        batch = default_collate(ROWS[rows]())

    def loss_and_gradient(batch):
        with torch.autocast("cuda", enabled=precision != torch.float32, dtype=torch.bfloat16):
            loss = task({name: value.cuda() for name, value in batch.items()})
        return loss, torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(task.parameters()))])

    with Operators() as operators:
        loss, gradient = loss_and_gradient(task.annotate_on_host(batch))
    expected_loss, expected_gradient = loss_and_gradient(batch)
    tolerance = 1e-5 if precision == torch.float32 else 2**-6
    assert loss.item() == pytest.approx(expected_loss.item(), rel=tolerance)
    assert (gradient - expected_gradient).norm() <= tolerance * expected_gradient.norm()
    fits_flash = precision == torch.bfloat16 and family in ("Llama", "Gemma3Text", "GPT2")
    assert ("torch_attn::_varlen_attn" in operators.names) == (rows == "packed" and fits_flash)


def test_packed_rows_in_an_activation_checkpoint_follow_the_run_on_a_cpu(device):
    def losses(*overrides):
        task = causal_lm(initializer_range=0.2)
        return curve(fit(task, ROWS["packed"](), "train.activation_checkpointing=LlamaDecoderLayer", *overrides))

    assert losses(device, "train.precision=bf16", "train.strategy=fsdp") == pytest.approx(losses("name=cpu"), rel=2**-6)
