"""Expert parallelism: each process holds some of a layer's experts, and the tokens travel to them and back."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from runner.parallel.mesh import Mesh, all_to_all
from runner.runtime.torch_internals import is_fake

IS_STACK_OF_EXPERTS = (
    "is_stack_of_experts"  # the attribute of a parameter that is to be split along its first dimension
)

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def split_experts(experts: nn.Module, mesh: Mesh) -> None:
    """Share out a module's experts over `mesh["expert"]`.

    Each of its parameters must be a stack with a row for each expert. It must be called as transformers calls such
    modules, with the tokens, the experts that each has chosen, and their weights. Its `num_experts` becomes the count
    on this process, and it is then given only those experts' tokens.
    """
    parameters = list(experts.parameters())
    count = len(parameters[0])
    mesh.check_divides("expert", count, "experts")
    for parameter in parameters:
        setattr(parameter, IS_STACK_OF_EXPERTS, True)
    local_count = count // mesh["expert"].size()
    vars(experts)["num_experts"] = local_count
    experts.forward = partial(_dispatched, experts.forward, local_count, mesh)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _dispatched(
    experts: Experts, local_count: int, mesh: Mesh, tokens: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Return what all experts together give for these tokens. It waits for the device, to learn how many to send."""
    group = mesh["expert"]
    size = group.size()
    # A dummy sends nothing, so that the bits of the other processes' results do not depend on it.
    routes = chosen.flatten()[:0] if mesh.is_idle else chosen.flatten()
    order = routes.argsort(stable=True)
    every_expert = torch.arange(size * local_count + 1, device=routes.device)
    counts_sent = torch.searchsorted(routes[order], every_expert).diff().view(size, local_count)
    counts_received = all_to_all(counts_sent, group)
    if is_fake(counts_sent):  # `lockstep plan` is tracing, and takes the experts to be equally busy
        sent = received = [len(share) for share in routes.tensor_split(size)]
    else:
        sent, received = torch.stack([counts_sent.sum(1), counts_received.sum(1)]).tolist()

    arrived = all_to_all(tokens[order // chosen.shape[1]], group, sent, received)
    local_experts = every_expert[:local_count].repeat(size)
    expert_of_row = local_experts.repeat_interleave(counts_received.flatten(), output_size=len(arrived))
    if not len(arrived):  # the experts must still be part of the backward pass
        arrived = torch.cat([arrived, arrived.new_zeros(1, arrived.shape[1])])
        expert_of_row = every_expert[:1]
    outputs = experts(arrived, expert_of_row[:, None], weights.new_ones(len(arrived), 1))
    returned = all_to_all(outputs[: sum(received)], group, received, sent)

    by_route = returned.new_zeros(chosen.numel(), returned.shape[1]).index_put((order,), returned)
    return (by_route.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(tokens.dtype)
