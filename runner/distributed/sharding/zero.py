"""DeepSpeed's ZeRO. Stage 1 shards the optimizer's state, stage 2 the gradients too, and stage 3 the weights too."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.checkpoint.shards import Cut, Shard, fill, read_whole
from runner.config.schema import TrainSection
from runner.distributed import deepspeed_internals
from runner.distributed.alignment import aligned
from runner.distributed.model.half_weights import gatherable_in_half
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward
from runner.distributed.sharding.base import Sharding
from runner.distributed.sharding.handlers import RefuseReleased
from runner.distributed.sharding.padded_step import Place, step_shards
from runner.distributed.sharding.pieces import IN_FLAT, Pieces
from runner.distributed.sharding.same_collectives import SameCollectives
from runner.distributed.sharding.zero_settings import engine_settings
from runner.distributed.world import World
from runner.optim.elementwise import is_elementwise_state, placed
from runner.optim.stepping import StepDecision
from runner.runtime import environment
from runner.runtime.errors import InputError


class Zero(Sharding):
    """Stages 1 and 2, in which every process holds the whole weights.

    DeepSpeed lays each group's parameters end to end, and gives each process one flat slice of them to step.

    Attributes:
        deepspeed: The library.
        engine: DeepSpeed's engine.
        optimizer: The run's one optimizer, which holds the flat slices. None for inference under stage 3.
        pieces: Where each parameter lies in its flat slice.
        trained: The name of each parameter that the optimizer steps.
    """

    shards_optimizer = True

    def __init__(self, model: PreparedModel, train: TrainSection, world: World, undo: ExitStack) -> None:
        super().__init__(model, world)
        self._train = train
        undo.enter_context(environment.default("LOCAL_RANK", "0"))  # DeepSpeed expects a launcher
        self.deepspeed = deepspeed_internals.import_deepspeed(world.device)
        self.deepspeed.init_distributed(dist.get_backend())
        self.optimizer: Any = next(iter(model.optimizers.values()), None)

        settings = engine_settings(train, world.device, model.task)
        for parameter in model.parameters.values():  # DeepSpeed cannot broadcast a transposed or channels_last one
            parameter.data = parameter.data.contiguous()
        self._place_task(settings, undo)
        if train.exact:
            self._pad_parameters()
        self.engine, *_ = self.deepspeed.initialize(model=model.root, optimizer=self.optimizer, config=settings)
        undo.callback(self.engine.destroy)

        self.trained = {model.parameters[name]: name for name in model.parameters if name in model.freezing.joined}
        self._views = {parameter: parameter.data for parameter in self.trained}  # of DeepSpeed's buffer of weights
        self._given_gradients: set[str] = set()
        if self.optimizer:
            deepspeed_internals.keep_optimizer(self.engine, self.optimizer)
            self.pieces = Pieces(self.optimizer, deepspeed_internals.places(self.engine, self.optimizer, self.trained))
            if world.device.type == "cuda" and train.offload == "none":
                deepspeed_internals.end_passes_without_waiting(self.engine)
        if train.exact:
            deepspeed_internals.ignore_gradients(self.engine)

    def _place_task(self, settings: dict[str, Any], undo: ExitStack) -> None:
        self._model.task.to(self._world.device)

    def _pad_parameters(self) -> None:
        """Give each parameter, in DeepSpeed's buffer, the alignment that it has on its own. Kernels round by that."""
        paddings = nn.ParameterList()
        self._model.root.add_module("paddings", paddings)
        for group in self.optimizer.param_groups:
            padded = []
            for parameter in group["params"]:
                padded.append(parameter)
                gap = aligned(parameter.numel()) - parameter.numel()
                if gap:
                    paddings.append(parameter.new_zeros(gap))
                    padded.append(paddings[-1])
            group["params"] = padded

    # DeepSpeed steps a copy of its own of this process's part of the weights

    def refresh_stepped_copies(self) -> None:
        """Bring those copies up to date, since a handler or a forward call may have changed the task's weights."""
        for parameter in self.trained:
            self._refresh_stepped_copy(parameter)

    def _refresh_stepped_copy(self, parameter: nn.Parameter) -> None:
        name = self.trained[parameter]
        view = self._views[parameter]
        if parameter.data_ptr() != view.data_ptr():  # its `data` was assigned, or an RNN has flattened its weights
            parameter.data = view.copy_(parameter.detach())
        self.pieces.view(name, self.pieces.flats[name]).copy_(view.view(-1)[self._stepped_elements(name)])

    def _load_parameter(self, parameter: nn.Parameter, saved: Tensor) -> None:
        super()._load_parameter(parameter, saved)
        if parameter in self.trained:
            self._refresh_stepped_copy(parameter)

    def _state_cut(self, name: str) -> Cut:
        """Return which process steps which part of a parameter."""
        return Cut(self.pieces.flats[name].numel(), int(self._views[self._parameters[name]].storage_offset()))

    def _stepped_elements(self, name: str) -> slice:
        """Return the elements of a flattened parameter that this process steps."""
        return self._state_cut(name).part(self._world.data.rank, self.shape(self._parameters[name]).numel())

    # Stepping on gradients that were added elsewhere. On those that DeepSpeed has added, `ZeroSum` steps

    def set_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            flat = self.pieces.flats[name]
            if flat.grad is None:
                flat.grad = torch.zeros_like(flat)
            flat.grad[self.pieces.place_of(name)] = gradient.view(-1)[self._stepped_elements(name)]
        self._given_gradients.update(gradients)

    def gather_gradient(self, name: str) -> Tensor | None:
        if name not in self._given_gradients:
            return None
        flat_gradient = self.pieces.flats[name].grad
        assert flat_gradient is not None
        whole = torch.zeros_like(self._parameters[name])
        whole.view(-1)[self._stepped_elements(name)] = flat_gradient[self.pieces.place_of(name)]
        self._world.data.all_reduce(whole)  # each element is added only to zeros
        return whole

    def step(self, optimizers: Sequence[Optimizer], decision: StepDecision) -> None:
        self.refresh_stepped_copies()
        self.pieces.split()
        without_gradient = set(self.trained.values()) - self._given_gradients
        with self.pieces.in_place_of_flats(without_gradient) as pieces:
            places = {
                piece: Place(self._stepped_elements(name).start, self._parameters[name].numel())
                for name, piece in pieces.items()
            }
            step_shards(self.optimizer, decision, places)
        self.optimizer.zero_grad()
        self._given_gradients.clear()
        deepspeed_internals.share_weights(self.engine)

    def _fill_optimizers(self, added: list[str]) -> None:
        raise InputError(
            f"{added[0]} began frozen and was unfrozen later, but train.strategy={self._train.strategy} shards only "
            "what is trainable at the start. Build the task with it trainable and freeze it in before_run, or use "
            "ddp or fsdp."
        )

    # Where the optimizer's state lives

    def _optimizer_states(self, optimizer: Optimizer, names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        for name in names:
            state = dict(self.pieces.state_of(name))
            shape = self.shape(self._parameters[name])
            for key, value in state.items():
                if value is IN_FLAT:
                    local = self.pieces.view(name, optimizer.state[self.pieces.flats[name]][key])
                    state[key] = Shard(local, shape, self._state_cut(name), self._world.data.size)
            yield name, state

    def _load_optimizer_states(self, optimizer: Optimizer, states: Mapping[str, Mapping[str, Any]]) -> None:
        loaded = {name: self._load_into_flat(name, state) for name, state in states.items() if state}
        for flat in set(self.pieces.flats.values()) - {self.pieces.flats[name] for name in loaded}:
            optimizer.state.pop(flat, None)
        self.pieces.restore(loaded)

    def _load_into_flat(self, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
        """Read a parameter's whole state into that of its flat slice, and return it as `Pieces` keeps it."""
        flat = self.pieces.flats[name]
        flat_state = self.optimizer.state[flat]
        shape = self.shape(self._parameters[name])
        elementwise = [key for key, value in state.items() if is_elementwise_state(key, value, shape)]
        for key in elementwise:
            if key not in flat_state:
                flat_state[key] = torch.zeros_like(flat)
            fill(self.pieces.view(name, flat_state[key]), state[key], self._stepped_elements(name).start)
        others = {key: read_whole(value) for key, value in state.items() if key not in elementwise}
        flat_state.update(placed(others, flat, self.optimizer))
        return placed(others, flat, self.optimizer) | dict.fromkeys(elementwise, IN_FLAT)

    def why_saves_together(self) -> str | None:
        return "DeepSpeed's state can only be saved by all processes, between two steps"

    def history(self) -> dict[str, Any]:
        # A kernel may round a flat slice differently from its pieces.
        return {"zero_steps_apart": self.pieces.apart}

    def load_history(self, history: Mapping[str, Any]) -> None:
        self.pieces.apart = history.get("zero_steps_apart", False)


class Zero3(Zero):
    """Stage 3, in which each module's weights are gathered just before it runs."""

    shards_weights = True

    def __init__(self, model: PreparedModel, train: TrainSection, world: World, undo: ExitStack) -> None:
        halved = gatherable_in_half(model.task)
        super().__init__(model, train, world, undo)
        self._views.clear()  # there is no buffer of whole weights
        model.root.saves_no_casts = True
        if model.root.dtype:
            for parameter in halved:
                deepspeed_internals.gather_in(model.root.dtype, parameter)
        self.same_collectives = SameCollectives(world)
        self._watch_collectives(undo)
        self._watch_gathered_weights(undo)
        self.around_handler = RefuseReleased(model.parameters, self._changed_copies)

    def _place_task(self, settings: dict[str, Any], undo: ExitStack) -> None:
        # DeepSpeed puts a function of its own in this one's place, for the whole process, and never takes it back.
        undo.callback(setattr, nn.functional, "linear", nn.functional.linear)
        # One parameter at a time. The engine alone would first move the whole model to the device.
        remote_device = "cpu" if self._train.offload == "all" else None
        self.deepspeed.zero.Init(
            self._model.root, config_dict_or_path=settings, dtype=torch.float32, remote_device=remote_device
        )
        for buffer in self._model.task.buffers():
            buffer.data = buffer.to(self._world.device)

    def _watch_collectives(self, undo: ExitStack) -> None:
        # By identity, since a torchmetric's hash follows its state.
        names = {id(item): name for name, item in (*self._parameters.items(), *self._model.task.named_modules())}

        def note(item: Any) -> None:
            self.same_collectives.note(names.get(id(item), ""))

        undo.enter_context(deepspeed_internals.collectives_through(self.engine, self.same_collectives.call, note))

    def _watch_gathered_weights(self, undo: ExitStack) -> None:
        def compare(gathered: Mapping[str, Tensor], *_: Any) -> None:
            self._note_lost_changes(gathered)

        names = {parameter: name for name, parameter in self._parameters.items()}
        for module in self._model.task.modules():
            gathered = {names[parameter]: parameter for parameter in module.parameters(recurse=False)}
            if gathered:
                undo.callback(module.register_forward_hook(partial(compare, gathered), prepend=True).remove)

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        return deepspeed_internals.whole_shape(parameter)

    def local(self, parameter: nn.Parameter) -> Tensor:
        return deepspeed_internals.shard(parameter)

    def cut(self, parameter: nn.Parameter) -> Cut:
        return Cut(self.local(parameter).numel())

    def gather(self, parameter: nn.Parameter) -> Tensor:
        shape = self.shape(parameter)
        padded = self._world.data.concatenate(self.local(parameter).to(self._world.device))
        return padded[: shape.numel()].view(shape)

    def drop_gathered(self) -> None:
        deepspeed_internals.release_gathered(self.engine)

    def forward(self, function: Forward, data: Any) -> Any:
        if self._world.device.type == "cuda":
            deepspeed_internals.gather_after_queued_work(self.engine)
        return self.engine(function, data)

    def infer(self, function: Forward, data: Any) -> Any:
        self.same_collectives.begin("infer")
        output = self.forward(function, data)
        self.same_collectives.end()
        return output

    def _refresh_stepped_copy(self, parameter: nn.Parameter) -> None:
        name = self.trained[parameter]
        self.pieces.view(name, self.pieces.flats[name]).copy_(self.local(parameter))

    def _state_cut(self, name: str) -> Cut:
        return self.cut(self._parameters[name])
