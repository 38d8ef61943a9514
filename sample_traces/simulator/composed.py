"""Runs composed from random segments, each with the true account of its structure."""

import random
from dataclasses import dataclass
from typing import get_args

import simpy

from sample_traces.simulator.cuda import Cuda
from sample_traces.simulator.host import Host
from sample_traces.simulator.parts import Part, RangeStyle
from sample_traces.simulator.plan import Planner
from sample_traces.simulator.recording import Recording
from sample_traces.simulator.truth import TrueSegment, true_segments
from sample_traces.simulator.workload import Machine


@dataclass(frozen=True)
class ComposedRun:
    recording: Recording
    truth: list[TrueSegment]
    """In order. Every GPU operation is in one segment; the short gap between two segments is in neither."""
    parts: list[Part]
    """What the program was told to do, which helps to explain a run."""


def compose(seed: int, nvtx: bool) -> ComposedRun:
    """The same seed gives the same work, at the same times, with and without NVTX."""
    draw = random.Random(seed)
    parts = Planner(draw).plan()
    style, names_parts = draw.choice(get_args(RangeStyle)), draw.random() < 0.4
    env, out, machine = simpy.Environment(), Recording(), Machine()
    host = Host(Cuda(env, out, machine, rank=0, seed=seed), style if nvtx else None, names_parts)
    out.gpu()
    env.run(env.process(host.run(parts)))
    out.add("TARGET_INFO_SYSTEM_ENV", name="CpuCores", value=str(machine.cores))
    out.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=1_700_000_000 * 10**9)
    out.add("ANALYSIS_DETAILS", duration=float(env.now), startTime=0, stopTime=float(env.now))
    return ComposedRun(out, true_segments(host.marks, out), parts)
