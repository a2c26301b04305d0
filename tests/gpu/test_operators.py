"""What trains on a CPU trains on a GPU, in each precision and in an exact run."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import runner
from runner.tasks import Supervised, ready_made
from tests.support import toys
from tests.support.runs import curve

SETTINGS = ["train.precision=fp32", "train.precision=bf16", "train.precision=fp16", "train.exact=true"]


def assert_trains_as_on_a_cpu(device, setting, make_task, *tensors):
    def fit(name, *overrides):
        torch.manual_seed(0)
        config = toys.bare(name=name, data={"batch_size": 8, "micro_batch_size": 4}, train={"steps": 4})
        data = TensorDataset(*tensors)
        overrides = ["optimizer={name: SGD, lr: 0.05}", *overrides]
        return runner.fit(config, overrides=overrides, task=make_task(), train=data, val=data)

    on_cpu, on_gpu = fit("cpu", setting), fit("gpu", setting, device)
    tolerance = 2**-6 if "16" in setting else 1e-4
    assert curve(on_gpu.run_dir) == pytest.approx(curve(on_cpu.run_dir), rel=tolerance)
    scores = {name: value for name, value in on_cpu.metrics.items() if name.startswith("val/")}
    assert {name: on_gpu.metrics[name] for name in scores} == pytest.approx(scores, rel=tolerance)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("loss", ready_made._LOSSES)
def test_each_ready_made_loss_for_each_pixel(device, loss, setting):
    ending = {"nll": nn.LogSoftmax(1), "bce": nn.Sigmoid()}.get(loss, nn.Identity())
    if loss in ("cross_entropy", "nll"):
        target = torch.randint(3, (16, 4, 4)).masked_fill(torch.rand(16, 4, 4) < 0.2, -100)
    else:
        target = torch.randint(2, (16, 3, 4, 4)).float()
    images = torch.randn(16, 2, 4, 4)
    assert_trains_as_on_a_cpu(
        device, setting, lambda: Supervised(nn.Sequential(nn.Conv2d(2, 3, 1), ending), loss), images, target
    )


@pytest.mark.parametrize("setting", SETTINGS)
def test_class_weights_and_each_kind_of_metric_for_each_token(device, setting):
    def task():
        metrics = {
            "accuracy": "accuracy",
            "function": functional.cross_entropy,
            "module": nn.CrossEntropyLoss(torch.tensor([3.0, 1, 2])),
            "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        }
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1)
        return Supervised(nn.Conv1d(3, 3, 1), loss, metrics)

    labels = torch.randint(3, (16, 5))
    assert_trains_as_on_a_cpu(device, setting, task, 4 * functional.one_hot(labels).transpose(1, 2).float(), labels)


class Reader(runner.Task):
    """None of its padding, sampling, pooling and loss has a deterministic backward kernel in every CUDA build."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 4, 1)
        self.shift = nn.Parameter(torch.eye(2, 3) * 0.9)

    def forward(self, batch):
        images, labels = batch
        grid = functional.affine_grid(self.shift.expand(len(images), 2, 3), images.shape, align_corners=False)
        x = functional.grid_sample(self.first(images), grid, align_corners=False)
        x = functional.interpolate(x, scale_factor=2, mode="bicubic")
        x = functional.pad(functional.adaptive_avg_pool2d(x, (1, 5))[:, :, 0], (1, 1), "reflect")
        lengths = [7] * len(x), [2] * len(x)
        return functional.ctc_loss(x.permute(2, 0, 1).log_softmax(2), labels, *lengths)


def test_kernels_with_no_deterministic_form_run_on_the_cpu_in_an_exact_run_only(device, capsys):
    assert_trains_as_on_a_cpu(
        device, "train.exact=true", Reader, torch.randn(16, 1, 6, 6), torch.randint(1, 4, (16, 2))
    )
    assert capsys.readouterr().err.count("no deterministic kernel of grid_sampler_2d_backward, so the CPU") == 1
    probabilities = torch.rand(2, device="cuda")
    with pytest.raises(RuntimeError, match="unsafe to autocast"), torch.autocast("cuda"):
        functional.binary_cross_entropy(probabilities, probabilities)
