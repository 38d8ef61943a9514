"""Host threads as a reader thinks of them: who works with whom, and where in the program each one is."""

from collections import Counter

import polars as pl

from nsys_diagnose.arrays import Ints, column, groups
from nsys_diagnose.timeline.events import EventIndex
from nsys_diagnose.timeline.intervals import Span, Spans
from nsys_diagnose.timeline.launches import NO_CALL, at_calls
from nsys_diagnose.timeline.nesting import NO_RANGE, Nest
from nsys_diagnose.trace import THREADS_PER_PID, Trace


class Threads:
    """Threads that launch mostly on one stream take turns at one job, as PyTorch's main and backward threads do.

    We call them a team: an NVTX range on one of them describes what the others launch meanwhile.
    """

    def __init__(self, trace: Trace, ops: pl.DataFrame) -> None:
        self._ranges, self.range_index = trace.ranges, EventIndex(trace.ranges)
        self._nests: dict[int, Nest] = {}
        launches = ops.select("stream", "call", thread=pl.Series(at_calls(trace.calls, "thread", column(ops, "call"))))
        usual = (
            launches.group_by("thread", "stream")
            .agg(pl.len(), pl.col("call").min())
            .filter(pl.col("call") != NO_CALL)
            .with_columns(pid=pl.col("thread") // THREADS_PER_PID)
            .sort("len", "call", descending=[True, False])
            .unique("thread", keep="first")
            .sort("call")
        )
        self.teams: list[list[int]] = (
            usual.group_by("pid", "stream", maintain_order=True).agg("thread")["thread"].to_list()
        )
        """In order of their first launch, as are the threads in each."""
        self.leads = {thread: team[0] for team in self.teams for thread in team}
        """For each thread that launches, in the same order, the first of its team."""
        self._team_of = {thread: team for team in self.teams for thread in team}

    def team(self, thread: int) -> list[int]:
        """`thread`, then its team-mates."""
        return [thread, *(mate for mate in self._team_of.get(thread, ()) if mate != thread)]

    def nest(self, thread: int) -> Nest:
        """The program's own ranges."""
        if thread not in self._nests:
            self._nests[thread] = Nest(self._ranges.filter(~pl.col("library"), thread=thread))
        return self._nests[thread]

    def path_at(self, thread: int, time_ns: int) -> list[str]:
        """The names of all ranges around a moment, from the outermost in."""
        around = self.range_index.overlapping(Span(time_ns, time_ns + 1))
        return next((path for mate in self.team(thread) if (path := around.filter(thread=mate)["name"].to_list())), [])

    def labels_at(self, thread: Ints, times_ns: Ints) -> pl.Series:
        """The innermost of the program's own ranges at each thread and time, or null."""
        labels = pl.repeat(None, len(times_ns), dtype=pl.String, eager=True)
        for own_thread, rows in groups(thread):
            for mate in self.team(own_thread):
                nest = self.nest(mate)
                found = nest.innermost_at(times_ns[rows])
                if (inside := found != NO_RANGE).any():
                    labels = labels.scatter(rows[inside], nest.ranges["label"].gather(found[inside]).cast(pl.String))
                    rows = rows[~inside]
        return labels

    def time_by_label(self, thread: int, spans: Spans) -> Counter[str]:
        """How `spans` of a thread's time divide among the innermost of the program's own ranges."""
        found: Counter[str] = Counter()
        claimed = Spans.of()
        for mate in self.team(thread):
            nest = self.nest(mate)
            annotated = nest.flat.clip(spans.hull)
            flat = annotated - claimed
            if len(flat) > len(spans):  # search for the few among the many
                flat &= spans
                time_ns = flat.length_ns
            else:
                time_ns = spans.covered_between(flat.start_ns, flat.end_ns)
            totals = pl.DataFrame({"label": nest.ranges["label"].gather(flat.tag), "time_ns": time_ns}).group_by(
                "label"
            )
            found.update({label: total_ns for label, total_ns in totals.sum().iter_rows() if total_ns})
            claimed = Spans.merge([claimed, annotated])
        return found
