"""`train.compile`."""

import shutil

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import runner
from tests.support import toys
from tests.support.language_models import causal_lm, token_rows
from tests.support.runs import assert_close, assert_same_run, weights


def test_compile_is_applied_once(monkeypatch):
    graphs, real, cuda_graphs = [], torch.compile, []

    def counting(function, options, dynamic):
        cuda_graphs.append(options.get("triton.cudagraphs"))
        return real(function, backend=lambda graph, inputs: graphs.append(graph) or graph)

    monkeypatch.setattr(torch, "compile", counting)
    config = toys.bare(data={"batch_size": 8, "micro_batch_size": 4}, train={"epochs": 3})
    compiled = runner.fit(
        config,
        overrides=["train.compile=reduce-overhead"],
        task=toys.supervised(),
        train=toys.points(16),
        val=toys.points(5),
    )
    assert (cuda_graphs, len(graphs)) == ([True], 1)
    plain = runner.fit(config | {"name": "plain"}, task=toys.supervised(), train=toys.points(16))
    assert_close(weights(compiled.run_dir), weights(plain.run_dir))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_keeps_the_dropout_masks_and_resumes_exactly():
    def fit(*overrides, stop=99):
        overrides = ["data.drop_last=true", *overrides]
        return runner.fit(toys.noisy(), overrides=overrides, callbacks=[toys.interrupt_at(stop)]).run_dir

    fit("train.compile=true", stop=5)
    assert_same_run(fit("train.compile=true"), fit("train.compile=true", "name=unbroken"))
    assert_close(weights("runs/run"), weights(fit("name=eager")))


def compiled_by(patch, forward=lambda graph: graph, backward=lambda graph: graph):
    """torch.compile with all of its tracing, and these two in place of inductor's code generation."""
    torch.compiler.reset()
    real, (of_forward, of_backward) = (
        torch.compile,
        (lambda graph, inputs, each=each: make_boxed_func(each(graph)) for each in (forward, backward)),
    )
    backend = aot_autograd(fw_compiler=of_forward, bw_compiler=of_backward)

    def compile(function, options=None, dynamic=None):  # DeepSpeed calls it too, without options, at its first use
        return real(function, backend=backend, dynamic=dynamic)

    patch.setattr(torch, "compile", compile)


def reusing_its_outputs(graph):
    """As a CUDA graph does: each replay writes its results to the same memory."""
    memory = {}

    def replay(*inputs):
        results = graph(*inputs)
        for index, result in enumerate(results):
            if result is not None:
                memory.setdefault(index, torch.empty_like(result)).data.copy_(result)
        return [memory[index].detach() if index in memory else None for index in range(len(results))]

    return replay


@pytest.mark.parametrize(
    ("mode", "strategy", "processes"), [("reduce-overhead", "ddp", 1), ("max-autotune", "zero1", 2)]
)
def test_cuda_graphs_do_not_overwrite_accumulated_gradients(on, mode, strategy, processes):
    config = toys.bare(data={"batch_size": 16, "micro_batch_size": 4}, train={"epochs": 3})

    def fit(*overrides):
        with pytest.MonkeyPatch.context() as patch:
            compiled_by(patch, backward=reusing_its_outputs)
            runner.fit(config, overrides=overrides, task=toys.supervised(), train=toys.points(32))

    on(processes, lambda: fit(f"train.compile={mode}", f"train.strategy={strategy}"))
    fit("name=eager")
    assert_close(weights("runs/run"), weights("runs/eager"))


@pytest.mark.parametrize(
    ("processes", "layers", "overrides"),
    [
        (1, 4, ["train.activation_checkpointing=LlamaDecoderLayer"]),
        (1, 17, []),
        (2, 4, ["train.activation_checkpointing=LlamaDecoderLayer", "train.strategy=fsdp", "train.precision=bf16"]),
    ],
)
def test_a_llamas_blocks_are_all_compiled_and_only_once(on, capsys, processes, layers, overrides):
    config = toys.bare(data={"batch_size": 4, "micro_batch_size": 2}, train={"steps": 2}, optimizer={"name": "SGD"})

    def fit(*more):
        products, run = [], []

        def counting(graph):
            products.append(count := sum(node.target is torch.ops.aten.mm.default for node in graph.graph.nodes))
            return lambda *inputs: run.append(count) or graph(*inputs)

        with pytest.MonkeyPatch.context() as patch:
            compiled_by(patch, forward=counting)
            given = {"task": causal_lm(layers=layers), "train": token_rows(8), "val": token_rows(3)}
            runner.fit(config, overrides=[*overrides, *more], **given)
        return sorted(count for count in products if count), sum(run)

    graphs, products_run = on(processes, lambda: fit("train.compile=true"))[0]
    assert graphs == [1, 7], "the output layer, and one block's seven layers"
    assert products_run == 4 // processes * (7 * layers * (1 + bool(overrides)) + 1)
    assert "warning" not in capsys.readouterr().out
    on(processes, lambda: fit("name=eager"))
    assert_close(weights("runs/run"), weights("runs/eager"))


class Uncompilable(nn.Linear):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


def test_a_model_that_mostly_runs_eagerly_is_pointed_out(monkeypatch, capsys):
    compiled_by(monkeypatch)
    model = nn.Sequential(Uncompilable(5, 5), Uncompilable(5, 5))
    task = runner.tasks.Supervised(model)
    config = toys.bare(data={"batch_size": 8}, train={"steps": 2, "compile": True})
    runner.fit(config, task=task, train=toys.points(16))
    assert capsys.readouterr().err.count("only 0 of 2 weight matrices are used in compiled code") == 1
