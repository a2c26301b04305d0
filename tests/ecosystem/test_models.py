"""Models and optimizers from other people's packages."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import runner
from tests.support import toys
from tests.support.ecosystem import Case, Loss

pytestmark = pytest.mark.ecosystem


def noise(*shape, seed=0):
    return torch.randn(24, *shape, generator=torch.Generator().manual_seed(seed))


def tokens(length=9):
    return torch.randint(3, 50, (24, length), generator=torch.Generator().manual_seed(0))


def mixture_of_experts(strategy):
    """Sixteen experts for a few tokens, so that each micro-batch leaves some unused."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 50}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 16, "num_experts_per_tok": 2}
    return Case(
        lambda: runner.hf.CausalLM(transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))),
        lambda: [{"input_ids": row} for row in tokens(3)],
        strategy=strategy,
    )


def speech(reduction):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 8), "num_conv_pos_embeddings": 4}
    steady = dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout"), 0.0)
    steady |= {"layerdrop": 0.0, "mask_time_prob": 0.0, "num_conv_pos_embedding_groups": 2, "vocab_size": 50}
    config = transformers.Wav2Vec2Config(**sizes, **steady, ctc_loss_reduction=reduction)
    return Case(
        lambda: Loss(transformers.Wav2Vec2ForCTC(config), lambda model, batch: model(batch[0], labels=batch[1]).loss),
        lambda: TensorDataset(noise(400), tokens(4)),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-3),
    )


def diffusion():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return Case(
        lambda: Loss(
            UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks),
            lambda model, batch: functional.mse_loss(model(batch[0] + batch[1], batch[2][:, 0]).sample, batch[1]),
        ),
        lambda: TensorDataset(noise(3, 8, 8), noise(3, 8, 8, seed=1), tokens()),
        strategy="fsdp",
    )


def segmentation():
    from monai.losses import DiceLoss
    from monai.networks.nets import UNet

    return Case(
        lambda: runner.tasks.Supervised(UNet(3, 1, 1, (4, 8), (2,), norm="batch"), DiceLoss(sigmoid=True)),
        lambda: TensorDataset(noise(1, 8, 8, 8), (noise(1, 8, 8, 8) > 0).float()),
        strategy="zero2",
    )


def decoder():
    from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

    def model():
        layers = Decoder(dim=16, depth=2, heads=2, attn_dim_head=64, rotary_pos_emb=True, use_rmsnorm=True)
        return AutoregressiveWrapper(TransformerWrapper(num_tokens=50, max_seq_len=9, attn_layers=layers))

    return Case(lambda: runner.tasks.ModelLoss(model()), lambda: TensorDataset(tokens()), strategy="zero3")


def neural_ode():
    from torchdiffeq import odeint_adjoint

    class Field(nn.Linear):
        def forward(self, time, state):
            return super().forward(state).tanh()

    def loss(field, batch):
        path = odeint_adjoint(field, batch[0], torch.linspace(0, 1, 3), method="rk4")
        return functional.mse_loss(path[-1], batch[1])

    return Case(lambda: Loss(Field(3, 3), loss), lambda: TensorDataset(noise(3), noise(3, seed=1)))


def quantiser():
    """Its codebook is a moving average in buffers, which it sums over the processes itself."""
    from vector_quantize_pytorch import VectorQuantize

    def loss(model, batch):
        codes, _, commitment = model[1](model[0](batch[0]))
        return functional.mse_loss(codes, batch[0]) + commitment

    return Case(
        lambda: Loss(nn.ModuleList([nn.Linear(4, 4), VectorQuantize(4, codebook_size=8)]), loss),
        lambda: TensorDataset(noise(5, 4)),
        refused=("Forward calls change the task's model.1._codebook", "train.allow_stateful_forward=true"),
        inexact="vector_quantize_pytorch calls all_reduce in a forward call",
    )


def schedule_free(strategy):
    from schedulefree import AdamWScheduleFree

    return Case(
        toys.supervised,
        lambda: toys.points(24),
        optimizer=lambda parameters: AdamWScheduleFree(parameters, lr=0.02, warmup_steps=2),
        strategy=strategy,
    )


def prodigy():
    from prodigyopt import Prodigy

    return Case(toys.supervised, lambda: toys.points(24), optimizer=lambda parameters: Prodigy(parameters, d0=1e-3))


CASES = {
    "Mixtral under zero2": lambda: mixture_of_experts("zero2"),
    "Mixtral under fsdp": lambda: mixture_of_experts("fsdp"),
    "wav2vec 2.0": lambda: speech("mean"),
    "wav2vec 2.0 with its default loss": lambda: speech("sum"),
    "diffusers": diffusion,
    "MONAI": segmentation,
    "x-transformers": decoder,
    "torchdiffeq": neural_ode,
    "vector-quantize-pytorch": quantiser,
    "schedulefree": lambda: schedule_free("ddp"),
    "schedulefree under fsdp": lambda: schedule_free("fsdp"),
    "Prodigy": prodigy,
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_in_a_plain_loop(on, capsys, name):
    CASES[name]().check(on, capsys)


def test_prodigy_is_not_sharded(on):
    with pytest.raises(runner.InputError, match="Prodigy is not element-wise"):
        on(2, lambda: prodigy().fit("sharded", "train.strategy=fsdp"))
