"""No sharding: every process holds all weights and all of the optimizers' state."""

from runner.distributed.model.prepared import PreparedModel
from runner.distributed.sharding.base import Sharding
from runner.distributed.world import World
from runner.optim.elementwise import placed


class Replicated(Sharding):
    """Moves the task to the device, and starts every process from rank zero's weights."""

    def __init__(self, model: PreparedModel, world: World) -> None:
        super().__init__(model, world)
        model.task.to(world.device)
        for optimizer in model.optimizers.values():  # Adagrad makes its state at once
            for parameter, state in optimizer.state.items():
                state.update(placed(state, parameter, optimizer))
        if world.size > 1:
            for name, parameter in model.parameters.items():  # DDP's own broadcast fails on a sparse buffer
                self._load_parameter(parameter, model.first_copy(name))
