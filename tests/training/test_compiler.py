"""`train.compile`."""

import shutil

import pytest
import torch

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, weights


def test_compile_is_applied_once(monkeypatch):
    graphs, real, cuda_graphs = [], torch.compile, []

    def counting(function, options):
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


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_keeps_the_dropout_masks_and_resumes_exactly():
    def fit(*overrides, stop=99):
        overrides = ["data.drop_last=true", *overrides]
        return runner.fit(toys.noisy(), overrides=overrides, callbacks=[toys.interrupt_at(stop)]).run_dir

    fit("train.compile=true", stop=5)
    assert_same_run(fit("train.compile=true"), fit("train.compile=true", "name=unbroken"))
    assert_close(weights("runs/run"), weights(fit("name=eager")))
