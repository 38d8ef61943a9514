"""Paper programs: one host thread and one stream, written as the program would be. Times are microseconds."""

from contextlib import contextmanager
from itertools import pairwise
from statistics import fmean

from builders import ns
from sample_traces.simulator.recording import D2H, GRAPH, H2D, Shape

CALL_US = 10  # from each launch to the next, and to the start of its work on an idle GPU
BYTES_PER_US = 20_000

GEMM, GEMV, ATTENTION = "ampere_sgemm_128x64_tn", "gemv2T_kernel_val", "flash_fwd_kernel"
POINTWISE, NORM, ADAM = "vectorized_elementwise_kernel<Add>", "layer_norm_kernel", "multi_tensor_apply_kernel<Adam>"


class Program:
    def __init__(self, trace, nvtx=True):
        self.trace, self.nvtx = trace, nvtx
        self.host = self.gpu = 0
        self.step_starts, self._step_opens = [], False

    def _queue(self, time, computes=True):
        launch, start = self.host, max(self.gpu, self.host + CALL_US)
        self.host, self.gpu = launch + CALL_US, start + time
        if computes and self._step_opens:
            self.step_starts.append(start)
            self._step_opens = False
        return launch, start, self.gpu

    def run(self, *names, time=50, blocks=108):
        for name in names:
            self.trace.kernel(*self._queue(time), name, shape=Shape(blocks=blocks))

    def graph(self, number, time):
        launch, start, end = self._queue(time)
        place = self.trace.out.place(self.trace.call("cudaGraphLaunch", launch, launch + 5))
        self.trace.out.add(GRAPH, start=ns(start), end=ns(end), **place, graphId=number, graphExecId=number)

    def _copy(self, kind, size_bytes):
        launch, *run = self._queue(2 + size_bytes // BYTES_PER_US, computes=False)
        self.trace.copy(kind, size_bytes, (launch, launch + 5), run)

    def upload(self, size_bytes):
        self._copy(H2D, size_bytes)

    def read_back(self, size_bytes=4):
        self._copy(D2H, size_bytes)
        self.sync()

    def sync(self):
        end = max(self.host, self.gpu) + 3
        self.trace.sync(self.host, end)
        self.host = end + 1

    def wait(self, time, os_call=None):
        if os_call:
            self.trace.os_call(os_call, self.host, self.host + time)
        self.host += time

    def call(self, name, time):
        self.trace.call(name, self.host, self.host + time)
        self.host += time + 1

    @contextmanager
    def range(self, name):
        start = self.host
        yield
        if self.nvtx:
            self.trace.range(name, start, self.host - 0.5)

    def steps(self, count):
        """The program's own steps, whose starts on the GPU are noted as the truth."""
        for number in range(count):
            self._step_opens = True
            yield number

    @property
    def step_ns(self):
        """The mean of all but the first."""
        return 1000 * fmean(later - earlier for earlier, later in pairwise(self.step_starts[1:]))

    def load_weights(self, count=40, size_bytes=50_000_000):
        for _ in range(count):
            self.upload(size_bytes)
            self.sync()

    def forward(self, layers=6, product=GEMM, attention=ATTENTION, time=50, blocks=108):
        self.run("embedding_kernel", time=time, blocks=blocks)
        for _ in range(layers):
            self.run(NORM, product, attention, POINTWISE, time=time, blocks=blocks)
            self.run(product, "gelu_kernel", time=time, blocks=4 * blocks)
        self.run(product, time=time, blocks=9 * blocks)

    def backward(self, layers=6):
        self.run("nll_loss_backward_kernel")
        for _ in range(layers):
            self.run("gelu_backward_kernel", "ampere_sgemm_128x64_nt", "flash_bwd_kernel", "ampere_sgemm_128x64_nn")
        self.run("embedding_backward_kernel")

    def diagnose(self, **options):
        return self.trace.diagnose(**{"window": "auto", **options})


def kinds(diagnosis):
    return " ".join(segment.kind for segment in diagnosis.segments)
