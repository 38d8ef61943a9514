import sqlite3
from contextlib import closing

import pytest

from builders import codes, ns
from nsys_diagnose import InputError, diagnose
from nsys_diagnose.catalogue.kernel_names import short_names
from nsys_diagnose.readers.sqlite import file as sqlite_file
from outputs import holding
from sample_traces.simulator.recording import KERNEL, RUNTIME, global_tid


def change(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_ordinals_map_to_physical_gpus_for_each_process(trace):
    trace.out.gpu(0, "first")
    trace.out.gpu(1, "second")
    for pid, gpu in ((10, 1), (20, 0)):
        trace.out.add("TARGET_INFO_CUDA_DEVICE", gpuId=gpu, cudaId=0, pid=pid)
        trace.out.add("MPI_RANKS", globalTid=global_tid(pid, pid), rank=pid // 10)
        trace.kernel(0, 10, 20, pid=pid)
    found = [(device.key, device.id, device.rank, device.name) for device in trace.diagnose().devices]
    assert found == [("gpu0-pid10", 0, 1, "second"), ("gpu0-pid20", 0, 2, "first")]


def test_two_processes_on_one_gpu_share_a_ledger_and_may_reuse_ids(trace):
    trace.kernel(0, 10, 110, pid=10)
    trace.call("cudaMalloc", 20, 30, pid=20)
    trace.kernel(300, 310, 410, pid=20)
    assert trace.ledger() == {"compute": 200, "launch_overhead": 200}


def test_a_call_recorded_twice_counts_once(trace):
    trace.kernel(0, 10, 110)
    trace.out.add(RUNTIME, **{**trace.last_call, "start": ns(1), "end": ns(4)})
    trace.sync(20, 115)
    diagnosis = trace.diagnose()
    assert (diagnosis.devices[0].kernel_count, codes(diagnosis)) == (1, set())


def test_the_oldest_exports_name_their_gpu_elsewhere(trace):
    trace.kernel(0, 10, 20)
    script = "CREATE TABLE TARGET_INFO_CUDA_GPU (name, deviceId); INSERT INTO TARGET_INFO_CUDA_GPU VALUES ('Old', 0)"
    assert diagnose(change(trace.write(), script)).devices[0].name == "Old"


@pytest.mark.parametrize(
    "damage", [{"start": 0, "end": 0}, {"end": 5}, {"end": None}, {"start": "soon"}, {"end": 2**63 - 1}]
)
def test_unusable_rows_are_dropped_and_disclosed(trace, damage):
    trace.kernel(0, 10, 20)
    trace.kernel(30, 40, 50).update(damage)
    diagnosis = trace.diagnose()
    assert (diagnosis.devices[0].kernel_time_ns, codes(diagnosis)) == (10_000, {"dropped_rows"})


def test_broken_utf8_in_a_name_is_replaced(trace):
    trace.kernel(0, 10, 20, "work")
    path = change(trace.write(), "UPDATE StringIds SET value = CAST(x'6bff6b' AS TEXT) WHERE value = 'work'")
    assert diagnose(path).kernels[0].name == "k\ufffdk"


def test_chunks_of_differing_types_join_up(trace, monkeypatch):
    monkeypatch.setattr(sqlite_file, "CHUNK_ROWS", 2)
    monkeypatch.setattr(sqlite_file.SqliteFile, "_leaves", lambda *_: None)
    for start in range(0, 700, 100):
        trace.kernel(start, start + 10, start + 20)
        row = trace.range("step", start, start + 90)
        if start < 400:
            row.update(text=None, textId=trace.out.intern("step"))
    diagnosis = trace.diagnose()
    assert (diagnosis.devices[0].kernel_count, diagnosis.nvtx_ranges[0].count) == (7, 7)


def test_a_trace_with_no_tables_of_events_says_how_to_capture(trace):
    diagnosis = trace.diagnose()
    assert diagnosis.verdict.bottleneck == "no_gpu_activity"
    assert diagnosis.capture.command.startswith("nsys profile --trace=cuda")
    assert {check.status for check in diagnosis.checks} == {"not_checkable"}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f'ALTER TABLE {KERNEL} DROP COLUMN "end"', "has no column end"),
        (f"ALTER TABLE {KERNEL} RENAME TO k; CREATE VIEW {KERNEL} AS SELECT * FROM k", "a view in place of"),
        ("DROP TABLE StringIds", "not an Nsight Systems export"),
    ],
)
def test_a_schema_that_cannot_be_read_is_refused(trace, script, message):
    trace.kernel(0, 10, 20)
    with pytest.raises(InputError, match=message):
        diagnose(change(trace.write(), script))


def test_unmerged_changes_are_refused_rather_than_missed(trace):
    path = trace.write()
    path.with_name(f"{path.name}-wal").write_bytes(b"pending")
    with pytest.raises(InputError, match="unmerged changes"):
        diagnose(path)


def test_private_values_stay_out_of_every_output(trace):
    trace.kernel(0, 10, 20)
    trace.range("load /home/SECRET/data", 0, 30)
    trace.out.intern("SECRET")
    for table in ("META_DATA_CAPTURE", "TARGET_INFO_SYSTEM_ENV", "META_DATA_EXPORT"):
        for name in ("CpuCores", "EXPORT_PRODUCT_VERSION", "HOST"):
            trace.out.add(table, name=name, value="SECRET")
    diagnosis = trace.diagnose()
    assert diagnosis.nvtx_ranges[0].name == "load \u2026"
    assert holding("SECRET", diagnosis, trace.path.parent) == {}
    assert str(trace.path.parent) not in diagnosis.to_json()


def test_short_names_tell_kernels_apart():
    wrapper = "void at::native::vectorized_elementwise_kernel<(int)4, at::native::{}<{}>>(int, T2)"
    names = [
        wrapper.format("FillFunctor", "float"),
        wrapper.format("MulFunctor", "float"),
        wrapper.format("MulFunctor", "int"),
    ]
    assert list(
        short_names([*names, "void cutlass::Kernel2<cutlass_80_gemm>(T1::Params)", "ampere_sgemm"]).values()
    ) == [
        "ampere_sgemm",
        "vectorized_elementwise_kernel<FillFunctor>",
        "vectorized_elementwise_kernel<MulFunctor> [float]",
        "vectorized_elementwise_kernel<MulFunctor>",
        "Kernel2<cutlass_80_gemm>",
    ]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("DELETE FROM StringIds WHERE value = 'work'", "the name of a kernel for 1 row"),
        (f"ALTER TABLE {KERNEL} DROP COLUMN streamId", "streamId"),
        ("ALTER TABLE CUPTI_ACTIVITY_KIND_MEMCPY DROP COLUMN copyKind", "copyKind"),
        ("UPDATE CUPTI_ACTIVITY_KIND_MEMCPY SET bytes = -4", "bytes"),
    ],
)
def test_a_missing_value_that_the_diagnosis_relies_on_is_a_warning(trace, script, words):
    trace.copy(1, 4096, (0, 5), (6, 8))
    trace.kernel(10, 20, 30, "work")
    (warning,) = diagnose(change(trace.write(), script)).warnings
    assert (warning.code, words in warning.message) == ("missing_values", True)


@pytest.mark.parametrize(("stream", "warned"), [(7, True), (8, False)])
def test_a_kernel_cannot_outlast_its_own_stream_s_later_launches(trace, stream, warned):
    trace.kernel(0, 10, 9000, stream=stream, name="long")
    for start in range(20, 8000, 100):
        trace.kernel(start, start + 10, start + 90)
    diagnosis = trace.diagnose()
    assert ("impossible_times" in codes(diagnosis)) == warned
    assert all(finding.share <= 1 for finding in diagnosis.findings)


def test_an_impossible_size_of_a_memset_counts_as_none(trace):
    trace.kernel(0, 10, 20)
    with closing(sqlite3.connect(trace.write())) as database, database:
        database.execute("DROP TABLE IF EXISTS CUPTI_ACTIVITY_KIND_MEMSET")
        database.execute(
            "CREATE TABLE CUPTI_ACTIVITY_KIND_MEMSET AS SELECT start + 20000 AS start, end + 20000 AS end, "
            f"deviceId, streamId, globalPid, {2**60} AS bytes FROM CUPTI_ACTIVITY_KIND_KERNEL"
        )
    launches = diagnose(trace.path, window="full").launches_frame()
    assert launches.select("kind", "size_bytes").rows() == [("kernel", None), ("memset", None)]
