"""Read an Nsight Systems export into a `Trace`."""

from dataclasses import replace

import polars as pl

from nsys_diagnose.core import parallel
from nsys_diagnose.model.schemas import empty_frames
from nsys_diagnose.model.trace import MAX_PIDS, GpuEvents, HostEvents, OpKind, Trace
from nsys_diagnose.readers.events import in_time_order
from nsys_diagnose.readers.nsys import device, host
from nsys_diagnose.readers.nsys.capture import read_capture
from nsys_diagnose.readers.nsys.export import Export
from nsys_diagnose.readers.nsys.gpus import Gpus, identify_gpus, read_metrics, read_ranks
from nsys_diagnose.readers.nsys.memory import read_memory
from nsys_diagnose.readers.nsys.mpi import read_mpi
from nsys_diagnose.readers.nsys.nvtx import read_nvtx
from nsys_diagnose.readers.nsys.samples import ExportStacks
from nsys_diagnose.readers.nsys.time_slices import read_cpu_slices, read_gpu_slices
from nsys_diagnose.readers.tables import Tables

TABLES_AT_ONCE = 2  # reading uses every core and sorting does not, so one table is sorted while another is read


def _read_work(export: Export) -> tuple[pl.DataFrame, Gpus]:
    ops = device.read_ops(export)
    gpus = identify_gpus(export, ops)
    return in_time_order(gpus.with_gpu_column(ops), "gpu", "kind", "name", "stream"), gpus


def read_trace(tables: Tables) -> Trace:
    export = Export(tables)
    with parallel.threads(TABLES_AT_ONCE) as pool:
        nvtx, work = pool.submit(read_nvtx, export), pool.submit(_read_work, export)
        api, system = pool.submit(host.read_calls, export), pool.submit(host.read_os_calls, export)
    (ranges, operators, signatures, thread_names), (ops, gpus), calls = nvtx.result(), work.result(), api.result()
    gpu_by_id = {gpu.export_id: index for index, gpu in enumerate(gpus.listed) if gpu.export_id is not None}
    migrations = device.read_migrations(export, (ops["kind"] == OpKind.MIGRATION).any())
    gpu_events = GpuEvents(
        ops=ops,
        stream_refs=gpus.with_gpu_column(device.read_stream_refs(export)),
        blocking_streams=device.read_blocking_streams(export),
        faults=in_time_order(gpus.with_gpu_column(device.read_faults(export)).drop("pid")),
        migrations=in_time_order(gpus.with_gpu_column(migrations).drop("pid")),
        gpu_slices=read_gpu_slices(export, gpu_by_id),
        metrics=read_metrics(export, gpu_by_id),
        memory=read_memory(export, gpus, calls),
    )
    stacks = ExportStacks(export)
    interpreter, ranges = host.read_interpreter(export, ranges, stacks)
    ranks = read_ranks(export, thread_names)
    host_events = HostEvents(
        calls=calls,
        ranges=ranges,
        operators=operators,
        signatures=signatures,
        os_calls=system.result(),
        messages=host.read_messages(export, (ops["kind"] == OpKind.COLLECTIVE).any()),
        overhead=host.read_overhead(export),
        cpu_slices=read_cpu_slices(export),
        interpreter=interpreter,
        thread_names=host.read_thread_names(export, thread_names),
        stacks=stacks,
        pids_per_file=MAX_PIDS,
        **read_mpi(export, ranges, ranks),
        **empty_frames("untraced"),
    )
    capture = replace(read_capture(export, calls), marks_operators=operators.height > 0)
    return Trace(gpus.with_ranks(ranks), gpu_events, host_events, capture)
