"""ZeRO at stage 3: the weights are sharded too."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.backends import zero_internals
from runner.backends.half_weights import gatherable_in_half
from runner.backends.zero import Zero
from runner.errors import InputError


class Zero3(Zero):
    shards_weights = True

    def _wrap(self) -> None:
        super()._wrap()
        if self.passes.dtype:
            for parameter in self._halved:
                zero_internals.gather_in(self.passes.dtype, parameter)

    def _partition(self, settings: dict[str, Any]) -> None:
        if self.config.train.compile:
            raise InputError("train.compile does not work under zero3. Use fsdp, or turn it off.")
        self.passes.saves_no_casts = True
        self._halved = gatherable_in_half(self.task)
        # DeepSpeed puts a function of its own in this one's place, for the whole process, and never takes it back.
        self._undo.callback(setattr, nn.functional, "linear", nn.functional.linear)
        # One parameter at a time. The engine alone would first move the whole model to the device.
        remote = "cpu" if self.config.train.offload == "all" else None
        self._deepspeed.zero.Init(self.passes, config_dict_or_path=settings, dtype=torch.float32, remote_device=remote)
        for buffer in self.task.buffers():
            buffer.data = buffer.to(self.world.device)

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        return zero_internals.whole_shape(parameter)

    def read(self, parameter: nn.Parameter) -> Tensor:
        shape = self.shape(parameter)
        return self.world.concatenated(self.local(parameter).to(self.world.device))[: shape.numel()].view(shape)

    def write(self, parameter: nn.Parameter, whole: Tensor) -> None:
        own = self._own_part(parameter, whole)
        self.local(parameter).copy_(own)
        if parameter.requires_grad:
            self._deepspeed.utils.safe_set_local_fp32_param(parameter, own)

    def local(self, parameter: nn.Parameter) -> Tensor:
        return zero_internals.shard(parameter)

    def weights_changed(self) -> None:
        zero_internals.release_gathered(self._engine)

    def _write_state(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None:
        # The setter for whole tensors fails on the last rank when the size does not divide.
        self._deepspeed.utils.safe_set_local_optimizer_state(parameter, self._own_part(parameter, whole), key)

    def _own_part(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        size = self.local(parameter).numel()
        part = whole.reshape(-1)[self.world.rank * size : (self.world.rank + 1) * size]
        return nn.functional.pad(part, (0, size - part.numel()))
