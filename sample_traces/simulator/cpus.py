"""A few logical CPUs that threads take turns on, with the scheduling events that a profiler would record."""

import simpy

from sample_traces.simulator.cuda import Work
from sample_traces.simulator.recording import Recording, global_tid
from sample_traces.simulator.workload import MS

SLICE_NS = 3 * MS


class Cpus:
    """With all of them busy, each runs at `busy_speed`, as hyperthreads of one core do."""

    def __init__(self, env: simpy.Environment, out: Recording, count: int, busy_speed: float) -> None:
        self.env, self.out, self._busy_speed = env, out, busy_speed
        self.free = simpy.Store(env)
        self.free.items.extend(range(count))

    @property
    def speed(self) -> float:
        return 1 if self.free.items else self._busy_speed


class Thread:
    def __init__(self, cpus: Cpus, pid: int, tid: int) -> None:
        self.pid, self._cpus, self._id = pid, cpus, global_tid(pid, tid)
        self._cpu: int | None = None
        self._since_ns = 0.0

    def _record(self, arrives: bool) -> None:
        now_ns = float(self._cpus.env.now)
        self._cpus.out.add("SCHED_EVENTS", start=now_ns, cpu=self._cpu, isSchedIn=int(arrives), globalTid=self._id)

    def sleep(self) -> None:
        if self._cpu is not None:
            self._record(arrives=False)
            self._cpus.free.put(self._cpu)
            self._cpu = None

    def work(self, time_ns: float) -> Work:
        """It keeps its CPU afterwards, until it sleeps or its time slice is over."""
        env = self._cpus.env
        while time_ns > 0:
            if env.now - self._since_ns >= SLICE_NS:
                self.sleep()
            if self._cpu is None:
                self._cpu = yield self._cpus.free.get()
                self._since_ns = env.now
                self._record(arrives=True)
            piece_ns = min(time_ns, SLICE_NS)
            time_ns -= piece_ns
            yield env.timeout(piece_ns / self._cpus.speed)
