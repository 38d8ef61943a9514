"""The steps of token generation: each is a prefill, a decode step or both, with its requests and tokens."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue import engines
from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Ints, column, columns, count_between
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import GpuTimeline
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.model.serving import StepKind, TokenEvidence
from nsys_diagnose.model.trace import HostEvents
from nsys_diagnose.program.engine_steps import COUNTS
from nsys_diagnose.program.graphs import graph_starts_ns
from nsys_diagnose.program.loops import Loop
from nsys_diagnose.program.positions import Positions, grows_in_grids, positions_in_shapes
from nsys_diagnose.program.repeats import MAX_MISMATCH
from nsys_diagnose.program.segments import RunSegment
from nsys_diagnose.program.sequence import LaunchSequence, Role, similarity

MAX_DECODE_RATIO = 3  # a step with this much more work than a decode step may be a prefill
Recomputing = Literal["shapes", "grids"]


@dataclass(frozen=True)
class TokenSteps:
    evidence: TokenEvidence
    steps: pl.DataFrame
    """In order: kind; the three counts of `StepCounts`, null where unknown; start_ns and end_ns on the GPU; time_ns,
    which leaves out waits for requests; launch_ns and done_ns; and whether it is `timed`, as a steady step."""
    waits: Spans
    """For requests."""
    is_marked: bool = False
    """Whether an engine's own ranges gave the steps."""
    speculates: bool = False
    recomputes: Recomputing | None = None
    """What shows that each step works on the whole sequence again."""
    length: int | None = None
    """Of the sequence in a middle step, where shapes give it."""

    def of(self, kind: StepKind) -> pl.DataFrame:
        """The timed steps of a kind. A prefill that is not steady counts where there is no other."""
        own = self.steps.filter(kind=kind)
        return timed if (timed := own.filter("timed")).height or kind == "decode" else own

    def spans(self, kind: StepKind) -> Spans:
        return Spans.of(*columns(self.of(kind), "start_ns", "end_ns")) - self.waits

    @cached_property
    def token_ns(self) -> Ints:
        return column(self.of("decode"), "time_ns")

    @cached_property
    def decode(self) -> Spans:
        return self.spans("decode")

    @cached_property
    def prefill(self) -> Spans:
        """The GPU's time in every step that holds a prefill, steady or not."""
        return Spans.cover(self.steps.filter(pl.col("kind") != "decode"))

    @property
    def between_requests(self) -> Spans:
        """From the end of one step's work to the launch of a prefill that no running request accompanies."""
        before_ns = self.steps.select(before=pl.col("done_ns").shift()).to_series()
        later = self.steps.with_columns(before_ns).filter(kind="prefill").drop_nulls("before")
        return Spans.union(*columns(later, "before", "launch_ns"))

    @property
    def with_requests(self) -> Spans:
        """The time in which an engine is known to have had a request: the next step decodes it."""
        followed = self.steps.filter(pl.col("kind").shift(-1) != "prefill")
        return Spans.cover(followed) if self.is_marked else Spans.of()


def _with_times(sequence: LaunchSequence, steps: pl.DataFrame, waits: Spans) -> pl.DataFrame:
    """`steps` has the positions `first` and `end`, `start_ns`, and `end_ns` where another step follows at once."""
    first, end = columns(steps, "first", "end")
    done_ns = blocks.taken(blocks.accumulated(np.maximum, sequence[: end.max()].end_ns), end - 1)
    steps = steps.with_columns(done_ns=pl.Series(done_ns), launch_ns=pl.Series(blocks.taken(sequence.launch_ns, first)))
    steps = steps.with_columns(end_ns=pl.max_horizontal(pl.coalesce("end_ns", "done_ns"), "start_ns"))
    start_ns, end_ns = columns(steps, "start_ns", "end_ns")
    return steps.with_columns(time_ns=pl.Series(end_ns - start_ns - waits.covered_between(start_ns, end_ns)))


def engine_token_steps(
    sequence: LaunchSequence, steps: pl.DataFrame, segments: list[RunSegment], ledger: Ledger
) -> TokenSteps:
    """`steps` are as `engine_steps` gives them."""
    loops = Spans.union(*np.array([own.timed for own in segments if own.loop], np.int64).reshape(-1, 2).T)
    timed, waits = pl.Series(loops.contains(column(steps, "start_ns"))), ledger.pieces[Reason.REQUEST_WAIT]
    steps = _with_times(sequence, steps.with_columns(end_ns=pl.col("start_ns").shift(-1), timed=timed), waits)
    return TokenSteps("nvtx", steps, waits, is_marked=True, speculates=steps["speculates"].any())


def _runs_an_engine(step: LaunchSequence) -> bool:
    used = [step.texts[code] for code in blocks.distinct(step.names)]
    return any(re.search(catalogue.ENGINE_NAMES[own], name) for own in engines.LANGUAGE_ENGINES for name in used)


def _replays_one_graph(loop: Loop, gpu: GpuTimeline, calls: pl.DataFrame) -> bool:
    """An engine does that in decode steps alone."""
    return bool(np.median(count_between(graph_starts_ns(gpu, calls), loop.starts_ns[:-1], loop.starts_ns[1:])) == 1)


def _loop_steps(sequence: LaunchSequence, loop: Loop, seen: Positions | None) -> pl.DataFrame:
    """A decode step is timed to the start of the next one of its request."""
    prefills = loop.tokens.prefills if loop.tokens else Spans.of()
    decodes = ~prefills.contains((loop.firsts + loop.ends) // 2)
    followed = np.append(decodes[1:] & (loop.ends[:-1] == loop.firsts[1:]), False)
    batch = pl.lit(seen and seen.batch, pl.Int64)
    steps = pl.DataFrame({"first": loop.firsts, "end": loop.ends, "start_ns": loop.starts_ns, "followed": followed})
    steps = steps.with_columns(
        end_ns=pl.when("followed").then(pl.col("start_ns").shift(-1)),
        kind=pl.lit("decode"),
        timed=pl.col("followed") & (pl.int_range(pl.len()) >= loop.warm_up_count),
        prefill_requests=0,
        prefill_tokens=0,
        decode_requests=batch,
    )
    prompts = pl.DataFrame({"first": prefills.start_ns, "end": np.minimum(prefills.end_ns, loop.end)}).with_columns(
        start_ns=pl.Series(sequence.start_ns[prefills.start_ns]),
        kind=pl.lit("prefill"),
        timed=pl.col("first") >= loop.firsts[loop.warm_up_count],
        prefill_requests=batch,
        decode_requests=0,
    )
    both = pl.concat([steps.filter(decodes).drop("followed"), prompts], how="diagonal_relaxed")
    return both.cast(pl.Schema(COUNTS)).sort("first")


def _of_loop(
    sequence: LaunchSequence, loop: Loop, host: HostEvents, gpu: GpuTimeline, waits: Spans
) -> TokenSteps | None:
    step = sequence[loop.firsts[-2] : loop.ends[-2]]
    is_forward = not step.count(Role.CONVOLUTION | Role.OPTIMIZER | Role.BACKWARD) and step.count(Role.MATRIX)
    seen = positions_in_shapes(sequence, loop, host) if is_forward or loop.tokens else None
    recomputes: Recomputing | None = "shapes" if seen and seen.recomputes else None
    if is_forward and not seen and grows_in_grids(loop, gpu.ops):
        recomputes = "grids"
    evidence: TokenEvidence | None = loop.tokens.evidence if loop.tokens else None
    if evidence in (None, "pattern"):
        evidence = "shapes" if seen else "pattern" if recomputes else evidence
    if evidence is None and is_forward and _runs_an_engine(step) and _replays_one_graph(loop, gpu, host.calls):
        evidence = "pattern"
    if evidence is None:
        return None
    steps = _with_times(sequence, _loop_steps(sequence, loop, seen), waits)
    found = TokenSteps(evidence, steps, waits, recomputes=recomputes, length=seen and seen.length)
    return found if len(found.token_ns) else None


def _has_kernels_of(sequence: LaunchSequence, loop: Loop, step: LaunchSequence) -> bool:
    own = sequence[loop.firsts[-2] : loop.ends[-2]]
    return similarity(own.names, step.names) >= 1 - MAX_MISMATCH and own.busy_ns < MAX_DECODE_RATIO * step.busy_ns


def loop_token_steps(
    sequence: LaunchSequence,
    segments: list[RunSegment],
    main: Loop | None,
    host: HostEvents,
    gpu: GpuTimeline,
    ledger: Ledger,
) -> TokenSteps | None:
    """Without an engine's ranges: from the main loop, or else the busiest other one, that generates tokens."""
    waits = ledger.pieces[Reason.REQUEST_WAIT]
    loops = [own.loop for own in sorted(segments, key=lambda own: (own.loop is not main, -own.busy_ns)) if own.loop]
    for loop in loops:
        if not (found := _of_loop(sequence, loop, host, gpu, waits) if loop is main or loop.tokens else None):
            continue
        step = sequence[loop.firsts[-2] : loop.ends[-2]]
        if not _runs_an_engine(step):
            return found
        # Its batch changes as requests come and go, and the same kernels in other shapes are then another loop.
        others = (own for own in loops if own is not loop and _has_kernels_of(sequence, own, step))
        more = [_with_times(sequence, _loop_steps(sequence, own, None), waits) for own in others]
        return replace(found, steps=pl.concat([found.steps, *more], how="vertical_relaxed").sort("first"))
    return None
