"""A batch too small to fill the GPU."""

from dataclasses import dataclass

from nsys_diagnose.core import units
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.rule import LOST_RECORDS, Detection, NotCheckable, Recommendation, Rule, RuleOutcome
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.topics.projections import limits
from nsys_diagnose.topics.projections.batches import (
    MIN_DOUBLING_GAIN,
    BatchNeeds,
    LargerBatch,
    batch_curve,
    larger_batch,
)
from nsys_diagnose.topics.projections.caveats import ONTO_TENSOR_CORES
from nsys_diagnose.topics.projections.move import Target

_INFERENCE = (
    "Run {} times as many inputs in each call. If they come one by one, gather them for a few milliseconds first."
)
_TRAINING = (
    "Raise the batch {} times. If you accumulate gradients, take as many times fewer micro-batches, and nothing else "
    "changes. Otherwise it changes the optimisation: tune the learning rate, and check convergence."
)


def _recommend(run: BatchNeeds, larger: LargerBatch, kernel_left: float) -> Recommendation:
    factor, step_ns, projection = larger.factor, run.window.step_ns, larger.projection
    latency = factor / larger.speedup.expected
    longer = f"{units.factor(latency)} as long" + (f", or {units.duration(step_ns * latency)}" if step_ns else "")
    most = limits.largest_batch(run.projector.base.memory, run.projector.base.gpu)
    room = f"about {units.factor(most)} the batch fits, or more" if most else None
    known = f"{units.percent(projection.known_share)} of the kernels' time; the rest goes by each kernel's grid"
    return Recommendation(
        title="Raise the batch size",
        seen=(
            f"The kernels have large fixed costs: {factor} times the batch would take them only "
            f"{units.factor(kernel_left * factor)} as long, and the host no more launches."
        ),
        why="A launch has a fixed cost, a small grid leaves SMs idle, and work on weights is the same for any batch.",
        confidence="likely",
        facts=(
            fact("A step then takes", longer, latency_ratio=latency, batch_factor=factor),
            fact("Memory", room or "not recorded, so try whether it fits", largest_factor=most),
            fact("Work is known for", known if projection.known_share < 1 else None, share=projection.known_share),
        ),
        actions=((_TRAINING if run.program.trains else _INFERENCE).format(factor),),
        confirm="Run it at that batch, and compare with `--items-per-step`.",
        fixes=(projection.change,),
        assumption=f"the batch is {factor} times as large{'' if projection.fits else ', and fits'}"
        + ", and the library then uses tensor cores" * (ONTO_TENSOR_CORES in projection.notes),
    )


@dataclass(frozen=True)
class _SmallBatch(Rule[BatchNeeds]):
    def check(self, run: BatchNeeds) -> RuleOutcome:
        if run.lost.too_many:
            return self.unchecked(LOST_RECORDS, 0)
        if not (run.replay and run.window.leader):
            return self.unchecked(NotCheckable("It needs a trace with a loop."), 0)
        if not run.projector.base.has_batch:
            return self.unchecked(NotCheckable("The trace shows no model, so it is not known to have a batch."), 0)
        if run.window.generator or run.program.framework.serves_tokens:
            return self.clear("For token generation, see \u201cMemory-bound decoding\u201d.", 0)
        if not (larger := larger_batch(run)):
            return self.unchecked(NotCheckable("The trace cannot support a projection to another batch."), 0)
        doubled = run.projector.project(Target(batch=2))
        by_kernels = 2 / run.replay.compute_left((doubled.change,))
        reason = f"Twice the batch would give {units.factor(batch_curve(run)[1].throughput)} the throughput"
        if min(by_kernels, larger.speedup.expected) < MIN_DOUBLING_GAIN or larger.projection.fits is False:
            return self.clear(
                f"{reason}. Its kernels alone would give {units.factor(by_kernels)}, and this check is about those."
                + " It would not fit." * (doubled.fits is False),
                0,
            )
        left = run.replay.compute_left((larger.projection.change,)) / larger.factor
        cost_ns = round(run.window.time_ns(Cause.COMPUTE) * (1 - left))
        return self.found(f"{reason}.", Detection(self.id, Cause.COMPUTE, cost_ns, _recommend(run, larger, left), ()))


RULE = _SmallBatch("small-batch", "Small batch")
