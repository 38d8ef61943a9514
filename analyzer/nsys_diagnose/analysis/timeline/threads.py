"""Which host threads launch onto the same stream, and which NVTX range each one is in."""

from collections import Counter

import polars as pl

from nsys_diagnose.analysis.timeline.launches import NO_CALL, at_calls
from nsys_diagnose.core.arrays import Ints, column, groups
from nsys_diagnose.core.event_index import EventIndex
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.model.nesting import NO_RANGE, RangeTree
from nsys_diagnose.model.trace import THREADS_PER_PID, HostEvents


class Threads:
    """Threads that launch mostly on one stream form a stream group, as PyTorch's main and backward threads do.

    They run one after another, so an NVTX range on one of them describes what the others launch meanwhile.
    """

    def __init__(self, host: HostEvents, ops: pl.DataFrame) -> None:
        self._ranges, self.range_index = host.ranges, EventIndex(host.ranges)
        self._trees: dict[int, RangeTree] = {}
        launches = ops.select("stream", "call", thread=pl.Series(at_calls(host.calls, "thread", column(ops, "call"))))
        usual = (
            launches.group_by("thread", "stream")
            .agg(pl.len(), pl.col("call").min())
            .filter(pl.col("call") != NO_CALL)
            .with_columns(pid=pl.col("thread") // THREADS_PER_PID)
            .sort("len", "call", descending=[True, False])
            .unique("thread", keep="first")
            .sort("call")
        )
        self.stream_groups: list[list[int]] = (
            usual.group_by("pid", "stream", maintain_order=True).agg("thread")["thread"].to_list()
        )
        """In order of their first launch, as are the threads in each."""
        self.group_leaders = {thread: group[0] for group in self.stream_groups for thread in group}
        """For each thread that launches, in the same order, the first of its stream group."""
        self._groups = {thread: group for group in self.stream_groups for thread in group}

    def group_of(self, thread: int) -> list[int]:
        """`thread`, then the others of its stream group."""
        return [thread, *(member for member in self._groups.get(thread, ()) if member != thread)]

    def range_tree(self, thread: int) -> RangeTree:
        """The program's own ranges."""
        if thread not in self._trees:
            self._trees[thread] = RangeTree(self._ranges.filter(~pl.col("library"), thread=thread))
        return self._trees[thread]

    def path_at(self, thread: int, time_ns: int) -> list[str]:
        """The names of all ranges around a moment, from the outermost in."""
        around = self.range_index.overlapping(Span(time_ns, time_ns + 1))
        return next(
            (path for member in self.group_of(thread) if (path := around.filter(thread=member)["name"].to_list())), []
        )

    def labels_at(self, thread: Ints, times_ns: Ints) -> pl.Series:
        """The innermost of the program's own ranges at each thread and time, or null."""
        labels = pl.repeat(None, len(times_ns), dtype=pl.String, eager=True)
        for asking_thread, rows in groups(thread):
            for member in self.group_of(asking_thread):
                tree = self.range_tree(member)
                innermost = tree.innermost_at(times_ns[rows])
                if (inside := innermost != NO_RANGE).any():
                    labels = labels.scatter(
                        rows[inside], tree.ranges["label"].gather(innermost[inside]).cast(pl.String)
                    )
                    rows = rows[~inside]
        return labels

    def time_by_label(self, thread: int, spans: Spans) -> Counter[str]:
        """How `spans` of a thread's time divide among the innermost of the program's own ranges."""
        times_ns: Counter[str] = Counter()
        claimed = Spans.of()
        for member in self.group_of(thread):
            tree = self.range_tree(member)
            annotated = tree.flat.clip(spans.hull)
            flat = annotated - claimed
            if len(flat) > len(spans):  # search for the few among the many
                flat &= spans
                time_ns = flat.length_ns
            else:
                time_ns = spans.covered_between(flat.start_ns, flat.end_ns)
            totals = pl.DataFrame({"label": tree.ranges["label"].gather(flat.tag), "time_ns": time_ns}).group_by(
                "label"
            )
            times_ns.update({label: total_ns for label, total_ns in totals.sum().iter_rows() if total_ns})
            claimed = Spans.merge([claimed, annotated])
        return times_ns
