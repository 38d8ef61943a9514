"""Draw the parts of a run, leaving out the combinations that a trace alone could not tell apart."""

import itertools
import math
import random
from dataclasses import replace

from sample_traces.simulator import kernel_pool
from sample_traces.simulator.kernel_pool import Network
from sample_traces.simulator.parts import (
    Bursts,
    Handover,
    Loop,
    Part,
    Pass,
    Pause,
    Phase,
    Request,
    Setup,
    Step,
    Teardown,
)
from sample_traces.simulator.workload import US, Machine

WORKLOAD_OPERATIONS = 3_000  # shared by a run's loops, so that hundreds of runs fit in a test
LEAST_WARM_STEPS, MOST_STEPS = 5, 40
LEAST_BARE_SOLVER_STEPS = 20  # with no handover, only a count well above any model's layers tells steps from layers
LEAST_STALLS = 3  # fewer could be pauses
PAUSE_STEPS = (22, 200)  # at least 20 steps, whatever the jitter
WIDTHS = (12, 20, 28, 36, 44, 52, 60)  # no two are a power of two apart, so grids of two widths never match
_WAITING: tuple[Handover, ...] = ("pageable upload", "readback", "sync")


def _longest_ns(step: Step) -> float:
    """A step's length if nothing in it overlaps."""
    machine, kernels = Machine(), step.kernels
    launch_ns = step.dispatch_ns + machine.launch_call_ns + machine.start_latency_ns
    launches_ns = launch_ns + len(kernels) * machine.graph_gap_ns if step.graph else launch_ns * len(kernels)
    handover_ns = step.upload_bytes / machine.pageable_bytes_per_ns + 20 * US
    return sum(kernel.time_ns for kernel in kernels) + launches_ns + handover_ns + step.host_ns


def _period_ns(part: Loop | Pass | Bursts) -> float:
    """The longest stretch that anyone could call the part's step."""
    if isinstance(part, Bursts):
        token_ns = _longest_ns(part.decode)
        return max(each.wait_ns + _longest_ns(each.prefill) + each.decode_count * token_ns for each in part.requests)
    return _longest_ns(part.step) + (part.stall_ns if isinstance(part, Loop) else 0)


def _forward(network: Network) -> Phase:
    layers = ((f"layer {number}", network.layer) for number in range(network.layer_count))
    return Phase("forward", ((None, network.embedding), *layers, (None, network.head)))


def _backward(network: Network) -> Phase:
    layers = ((f"layer {number}", network.layer_backward) for number in reversed(range(network.layer_count)))
    return Phase("backward", ((None, network.loss), *layers, (None, network.embedding_backward)))


class Planner:
    def __init__(self, draw: random.Random) -> None:
        self._draw = draw
        self._widths = draw.sample(WIDTHS, len(WIDTHS))
        self._solver_width = self._widths.pop()
        self._solvers: list[set[str]] = []
        self._trained: Network | None = None
        self._dispatch_ns = draw.uniform(2, 25) * US
        self._operations = WORKLOAD_OPERATIONS

    def _chance(self, probability: float) -> bool:
        return self._draw.random() < probability

    def _between(self, low: float, high: float) -> float:
        """Every order of magnitude is as likely as any other."""
        return math.exp(self._draw.uniform(math.log(low), math.log(high)))

    def _network(self, most_layer_kernels: int) -> Network:
        mean_ns = self._between(4 * US, 400 * US)
        return kernel_pool.draw_network(self._draw, mean_ns, self._widths.pop(), most_layer_kernels)

    def _step(self, phases: tuple[Phase, ...], handover: Handover) -> Step:
        step = Step(phases, handover, self._dispatch_ns)
        size_bytes = 1024 * round(self._between(4, 4096)) if "upload" in handover else 0
        return replace(step, upload_bytes=size_bytes, host_ns=_longest_ns(step) * self._between(0.005, 0.6))

    def _network_step(self) -> Step:
        draw, room = self._draw, self._operations // (LEAST_WARM_STEPS + 3)
        phases: tuple[Phase, ...]
        trained, self._trained = self._trained, None
        if trained and self._chance(0.5):
            phases = (_forward(trained),)
        elif self._chance(0.5):
            micro_batches = draw.randint(2, 4) if self._chance(0.3) else 1
            network = self._trained = self._network(room // (2 * micro_batches) - 4)
            optimizer = Phase("optimizer", ((None, network.optimizer),))
            phases = (*(_forward(network), _backward(network)) * micro_batches, optimizer)
        else:
            phases = (_forward(self._network(room)),)
        step = self._step(phases, draw.choice((*_WAITING, "readback", "pinned upload", "none")))
        return replace(step, graph="nodes" if self._chance(0.6) else "whole") if self._chance(0.2) else step

    def _solver_step(self) -> Step:
        draw, repeated = self._draw, self._chance(0.35)
        while True:
            count = 1 if repeated else draw.randint(1, 3)
            kernels = kernel_pool.draw_solver(draw, self._between(10 * US, 2000 * US), self._solver_width, count)
            names = {kernel.name for kernel in kernels}
            if names not in self._solvers:
                break
        self._solvers.append(names)
        if repeated:
            return self._step((Phase("sweeps", ((None, kernels * draw.randint(2, 16)),)),), "sync")
        handovers: tuple[Handover, ...] = ("readback", "sync", "none") if count > 1 else ("readback", "sync")
        phases = tuple(Phase(kernel.name.split("(")[0], ((None, (kernel,)),)) for kernel in kernels)
        return self._step(phases, draw.choice(handovers))

    def _loop(self) -> list[Loop | Pass | Bursts]:
        """One loop, or two runs of it."""
        draw, layered = self._draw, self._chance(0.65)
        step = self._network_step() if layered else self._solver_step()
        size, step_ns = len(step.kernels), _longest_ns(step)
        # A cold step shows as one only if it has two launches for the module loads to come between.
        cold = size > 1 and not step.graph and self._chance(0.7)
        warmup_count = draw.randint(1, 3) if cold else 1
        least = LEAST_BARE_SOLVER_STEPS if step.handover == "none" and not layered else LEAST_WARM_STEPS
        most = max(least, min(MOST_STEPS, self._operations // size) - warmup_count)
        loop = Loop(step, warmup_count, draw.randint(least, most), cold_ns=step_ns * draw.uniform(1.5, 6) * cold)
        if layered and not step.graph and self._chance(0.35):
            numbers = draw.sample(range(loop.warm_count), draw.randint(1, max(1, loop.warm_count // 8)))
            loop = replace(loop, swaps=tuple((warmup_count + number, draw.randrange(size)) for number in numbers))
        # A host that runs ahead of the GPU would hide its stalls.
        longest_interval = min(8, (loop.warm_count - 1) // LEAST_STALLS)
        if step.handover in _WAITING and longest_interval >= 3 and self._chance(0.4):
            every, call = draw.randint(3, longest_interval), draw.choice((None, "write", "poll"))
            return [replace(loop, stall_every=every, stall_ns=step_ns * draw.uniform(1.5, 8), stall_call=call)]
        if most >= 2 * least + 1 and self._chance(0.25):
            first_count = draw.randint(least, most - least - 1)
            again = Loop(step, 0, draw.randint(least + 1, most - first_count), warmup_count + first_count)
            return [replace(loop, warm_count=first_count), replace(again, swaps=loop.swaps)]
        return [loop]

    def _pass(self) -> Pass:
        network = self._network(12 * 7)
        phases = (_forward(network), _backward(network)) if self._chance(0.4) else (_forward(network),)
        return Pass(replace(self._step(phases, self._draw.choice(("readback", "sync"))), host_ns=0))

    def _bursts(self) -> Bursts:
        draw = self._draw
        counts = [draw.randint(8, 30) for _ in range(draw.randint(2, 5))]
        network = self._network(self._operations // (sum(counts) + len(counts)) - 5)
        decode = self._step((_forward(network),), "readback")
        idle, other_products = self._chance(0.6), self._chance(0.5)
        requests: list[Request] = []
        for count in counts:
            prompt_tokens = 16 * draw.randint(4, 32)
            wide = _forward(kernel_pool.for_prompt(network, prompt_tokens, other_products))
            wait_ns = _longest_ns(decode) * self._between(5, 300) if idle and requests else 0
            requests.append(Request(wait_ns, replace(decode, phases=(wide,), upload_bytes=8 * prompt_tokens), count))
        return Bursts(replace(decode, graph="nodes") if self._chance(0.2) else decode, tuple(requests))

    def _setup(self) -> Setup:
        draw = self._draw
        initializers = kernel_pool.draw_initializers(draw, self._between(5 * US, 100 * US))
        candidate_count = draw.randint(8, 30) if self._chance(0.3) else 0
        return Setup(
            allocation_count=draw.randint(1, 20),
            module_count=draw.randint(1, 4),
            chunk_count=round(self._between(1, 300)),
            chunk_bytes=1_000_000 * draw.choice((1, 2, 8, 32)),
            initializers=initializers * draw.choice((0, 1, 1, draw.randint(2, 12))),
            candidates=kernel_pool.draw_candidates(draw, self._between(20 * US, 300 * US), candidate_count),
            trial_count=draw.randint(2, 4),
        )

    def _teardown(self) -> Teardown:
        checksum = kernel_pool.draw_kernel(self._draw, "checksum(const float *, int, double *)", 80 * US, 27)
        result_bytes = round(self._between(1e5, 1e8))
        return Teardown(result_bytes, checksum if self._chance(0.5) else None, self._draw.randint(1, 10))

    def _workload(self) -> list[Loop | Pass | Bursts]:
        if self._chance(0.1):
            return [self._pass()]
        count = self._draw.choice((1, 1, 2, 2, 3))
        self._operations = WORKLOAD_OPERATIONS // count
        stretches = [self._loop() for _ in range(count)]
        if self._chance(0.25):
            stretches[self._draw.randrange(count)] = [self._bursts()]
        if self._chance(0.2):
            # Never first: a pass before every loop could be a part of set-up.
            stretches.insert(self._draw.randint(1, count), [self._pass()])
        return [part for stretch in stretches for part in stretch]

    def plan(self) -> list[Part]:
        """Pauses come only within the workload, since a gap beside set-up or teardown could belong to those."""
        parts: list[Part] = [self._setup()] if self._chance(0.75) else []
        workload = self._workload()
        parts.append(workload[0])
        for before, after in itertools.pairwise(workload):
            periods_ns = _period_ns(before), _period_ns(after)
            resumed = isinstance(after, Loop) and not after.warmup_count
            if resumed or self._chance(0.45):
                call = self._draw.choice((None, "read", "nanosleep"))
                parts.append(Pause(max(periods_ns) * self._between(*PAUSE_STEPS), call))
            parts.append(after)
        return [*parts, self._teardown()] if self._chance(0.5) else parts
