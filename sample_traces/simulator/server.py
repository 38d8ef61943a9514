"""A simulated language model server with continuous batching, and the true figures of its run."""

import random
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import simpy

from sample_traces.simulator.cuda import Cuda, Kernel, Work
from sample_traces.simulator.recording import D2H, H2D, Recording, Shape
from sample_traces.simulator.workload import US, Machine

MS = 1_000 * US
PRODUCT = "sm80_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x32_stage4_tensor16x8x16"
ATTENTION = "flash_fwd_kernel"
NORM = "void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>()"
BYTES_PER_NS, FLOPS_PER_NS = 1_300, 200_000  # what the simulated A100's products reach
KV_BYTES_PER_TOKEN = 4_096  # in each layer


@dataclass(frozen=True)
class Server:
    seed: int = 0
    engine: Literal["vLLM", "SGLang", "TensorRT-LLM"] = "vLLM"
    """It names the ranges. SGLang never mixes prefill and decode in a step."""
    requests: int = 40
    arrival_ns: float = 12 * MS
    """The mean time between two requests."""
    prompt_tokens: int = 600
    output_tokens: int = 40
    chunk_tokens: int = 2_048
    layers: int = 6
    weight_bytes: int = 3 * 10**9
    graph_tokens: int = 64
    """A decode step with more runs without a graph."""
    piecewise: bool = False
    dispatch_ns: float = 4 * US
    schedule_ns: float = 150 * US
    sample_ns: float = 50 * US


class TrueStep(NamedTuple):
    prefill_requests: int
    prefill_tokens: int
    decode_requests: int
    stalled_requests: int
    """Those that were decoding, and had no part in it."""
    start_ns: float
    end_ns: float
    """On the host, which waits for each step's tokens."""

    @property
    def kind(self) -> str:
        return "decode" if not self.prefill_tokens else "mixed" if self.decode_requests else "prefill"


@dataclass
class _Request:
    arrival_ns: float
    prompt_left: int
    output_left: int
    length: int = 0


@dataclass
class ServerRun:
    recording: Recording = field(default_factory=Recording)
    steps: list[TrueStep] = field(default_factory=list)
    idle_ns: float = 0
    """With no request, after the first."""


def _range_name(server: Server, number: int, prefills: int, tokens: int, decodes: int) -> str:
    if server.engine == "SGLang":
        return f"step[EXTEND bs={prefills} toks={tokens}]" if prefills else f"step[DECODE bs={decodes}]"
    if server.engine == "TensorRT-LLM":
        return f"[Executor] _forward_step {number}: {prefills} ctx reqs, {tokens} ctx tokens, {decodes} gen reqs"
    return f"execute_context_{prefills}({tokens})_generation_{decodes}({decodes})"


def _layer(server: Server, tokens: int, cached_tokens: int) -> list[Kernel]:
    """A product takes the longer of reading its weights and of its arithmetic."""
    weight_bytes = server.weight_bytes / server.layers / 2
    product_ns = max(weight_bytes / BYTES_PER_NS, weight_bytes * tokens / FLOPS_PER_NS)
    product = Kernel(PRODUCT, product_ns, Shape(blocks=216 * -(-tokens // 128)))
    attention = Kernel(ATTENTION, 5 * US + cached_tokens * KV_BYTES_PER_TOKEN / BYTES_PER_NS, Shape())
    return [Kernel(NORM, 3 * US, Shape(blocks=tokens)), product, attention, product]


class _Engine:
    def __init__(self, cuda: Cuda, server: Server, run: ServerRun) -> None:
        self._cuda, self._server, self._run = cuda, server, run
        draw, self._coming, arrival_ns = random.Random(server.seed), [], 0.0
        for _ in range(server.requests):
            prompt, output = (
                round(own * draw.uniform(0.5, 1.5)) for own in (server.prompt_tokens, server.output_tokens)
            )
            self._coming.append(_Request(arrival_ns, prompt, output))
            arrival_ns += draw.expovariate(1 / server.arrival_ns)

    def _host(self, name: str, time_ns: float) -> Work:
        start_ns = self._cuda.env.now
        yield self._cuda.pause(time_ns, name)
        self._run.recording.range(name, start_ns, self._cuda.env.now)

    def _model(self, tokens: int, cached_tokens: int, only_decodes: bool) -> Work:
        cuda, server = self._cuda, self._server
        layer = _layer(server, tokens, cached_tokens)
        graphed = only_decodes and tokens <= server.graph_tokens
        if graphed and not server.piecewise:
            yield from cuda.launch_graph(layer * server.layers, nodes=True)
            return
        for _ in range(server.layers):
            for piece in (layer[:2], layer[2:3], layer[3:]) if graphed else ([kernel] for kernel in layer):
                yield cuda.pause(server.dispatch_ns)
                is_eager = not graphed or piece[0].name == ATTENTION
                yield from cuda.launch(piece[0]) if is_eager else cuda.launch_graph(piece, nodes=True)

    def _step(self, running: list[_Request]) -> Work:
        cuda, server, start_ns = self._cuda, self._server, self._cuda.env.now
        ready = [own for own in running if not own.prompt_left]
        is_exclusive = server.engine == "SGLang" and len(ready) < len(running)
        decoding, chunks = [] if is_exclusive else ready, list[int]()
        for request in running:
            if tokens := min(request.prompt_left, server.chunk_tokens - len(decoding) - sum(chunks)):
                chunks.append(tokens)
                request.prompt_left -= tokens
                request.length += tokens
        for request in decoding:
            request.output_left -= 1
            request.length += 1
        yield from self._host("schedule", server.schedule_ns)
        opened_ns, counts = cuda.env.now, (len(chunks), sum(chunks), len(decoding))
        yield from cuda.copy(H2D, 8 * (sum(chunks) + len(decoding)), pinned=True)
        yield from self._model(sum(chunks) + len(decoding), sum(own.length for own in decoding), not chunks)
        self._run.recording.range(_range_name(server, len(self._run.steps), *counts), opened_ns, cuda.env.now)
        yield from cuda.copy(D2H, 8 * len(running), pinned=True)
        yield from cuda.synchronize()
        yield from self._host("sample_tokens", server.sample_ns)
        self._run.steps.append(TrueStep(*counts, len(ready) - len(decoding), start_ns, cuda.env.now))

    def serve(self) -> Work:
        env, running = self._cuda.env, list[_Request]()
        while self._coming or running:
            # An engine asks for new requests in every step, and blocks only if it has none.
            idle_ns = 0 if running else max(self._coming[0].arrival_ns - env.now, 0)
            start_ns = env.now
            yield env.timeout(idle_ns + 20 * US)
            self._run.recording.range("recv_requests", start_ns, env.now)
            self._run.idle_ns += idle_ns
            while self._coming and self._coming[0].arrival_ns <= env.now:
                running.append(self._coming.pop(0))
            yield from self._step(running)
            running = [own for own in running if own.output_left]


def simulate_server(server: Server) -> ServerRun:
    env, run = simpy.Environment(), ServerRun()
    run.recording.gpu()
    env.run(env.process(_Engine(Cuda(env, run.recording, Machine(), 0, server.seed), server, run).serve()))
    return run
