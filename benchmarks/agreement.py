"""What a step's one sum of host values costs on many ranks: measured on two, and simulated from that."""

import os
import random
import statistics
import subprocess
import time
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks import harness
from runner.distributed.world import Hop, World, hops

STEP_SECONDS = 0.2
NETWORK_SECONDS = 2 * 25e-6  # assumed for a hop between nodes, beyond loopback's time: gloo asks, and then sends


def simulated(size: int, hop: Callable[[], float]) -> float:
    """When the last of `size` ranks has its sum, if all begin at once and follow their real plans."""
    plans = {rank: deque(hops(rank, size)) for rank in range(size)}
    clocks = [0.0] * size
    sent = {(rank, target): 0.0 for rank, plan in plans.items() for target in plan[0].targets}  # and when
    while plans:
        for rank, plan in list(plans.items()):
            sources = [(source, rank) for source in plan[0].terms if source != rank]
            if all(source in sent for source in sources):
                clocks[rank] = max([clocks[rank], *map(sent.pop, sources)]) + hop() * bool(sources)
                plan.popleft()
                if plan:
                    sent |= {(rank, target): clocks[rank] for target in plan[0].targets}
                else:
                    del plans[rank]
    return max(clocks)


def timed(function: Callable[[], object], count: int = 3000) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times[count // 10 :]


def main() -> None:
    dist.init_process_group("gloo")
    world, totals = World(torch.device("cpu"), dist.get_rank(), 2), torch.zeros(8, dtype=torch.float64)
    team = Hop([1 - world.rank] * 3, [world.rank, *[1 - world.rank] * 3])  # the other process stands for three
    exchange, ring = timed(lambda: world._swap(totals, team)), timed(lambda: dist.all_reduce(totals))
    dist.destroy_process_group()
    if not world.is_main:
        return
    hop, rows = statistics.median(exchange), []
    chance = random.Random(0)
    for size in (8, 64, 256, 1000, 1024):
        even = simulated(size, lambda: hop + NETWORK_SECONDS)
        noisy = statistics.median(simulated(size, lambda: chance.choice(exchange) + NETWORK_SECONDS) for _ in range(9))
        in_a_ring = 2 * (size - 1) * (statistics.median(ring) / 2 + NETWORK_SECONDS)
        rows.append([size, *(f"{1000 * each:.2f} ms ({each / STEP_SECONDS:.2%})" for each in (even, noisy, in_a_ring))])
    title = f"One hop takes {1e6 * hop:.0f} µs here, and gloo's all-reduce {1e6 * statistics.median(ring):.0f} µs"
    harness.print_table(title, ["Ranks", "In teams", "With this machine's jitter", "In gloo's ring"], rows)


if __name__ == "__main__":
    main() if "RANK" in os.environ else subprocess.run(harness.accelerate(2, "-m", "benchmarks.agreement"), check=True)
