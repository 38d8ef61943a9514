"""Wording of the tables that back up the findings: transfers, ranks, operators and utilisation."""

from nsys_diagnose.core import units
from nsys_diagnose.core.text import sentence_case
from nsys_diagnose.model.ledger import MINOR_SHARE
from nsys_diagnose.model.operators import Operator
from nsys_diagnose.model.result import DiagnosisFields, Transfer
from nsys_diagnose.report.assets import LABELS

LISTED_RATES = 8  # the GPUs of one machine
SHOWN_SHAPES = 3
MARKDOWN_OPERATORS = 8
MIN_FIGURE = 0.001  # a smaller figure would need an exponent
MIN_NAMED_SHARE = 0.001


def transfer_kind(transfer: Transfer) -> str:
    memory = f", {'pageable' if transfer.pageable else 'pinned'}" if transfer.direction else ""
    return sentence_case(transfer.kind) + memory


def rates_by_device(transfer: Transfer) -> str:
    """Each GPU's rate, the slowest first."""
    rates = sorted(transfer.bytes_per_s_by_device.items(), key=lambda item: item[1])
    more = f", and {len(rates) - LISTED_RATES} faster" if len(rates) > LISTED_RATES else ""
    return ", ".join(f"{device} {units.rate(rate)}" for device, rate in rates[:LISTED_RATES]) + more


def rank_columns(diagnosis: DiagnosisFields) -> list[tuple[str, str]]:
    """The fields that some rank has time in, with their headings."""
    rows = diagnosis.ranks.rows if diagnosis.ranks else ()
    return [column for column in LABELS["rank_columns"].items() if any(getattr(row, column[0]) for row in rows)]


def asked_for(diagnosis: DiagnosisFields) -> list[str]:
    """The figures that need numbers from the user, such as FLOPs per step or the GPU price."""
    if (utilisation := diagnosis.utilisation) is None:
        return []
    wanted = {"mfu": {"flops-per-step", "parameters"}, "hfu": {"recompute"}, "mbu": {"weight-bytes"}}
    lines = [
        f"{metric.name}: {metric.how_to_get}."
        if metric.value is None
        else f"{metric.name} is {metric.value:.1%} of {metric.source}."
        for metric in utilisation.rungs
        if wanted.get(metric.id, set()) & diagnosis.options.keys()
    ]
    if (priced := utilisation.cost) and priced.per_useful_hour:
        lines.append(f"A useful GPU-hour costs {units.money(priced.per_useful_hour, priced.currency)}.")
    return lines


def operator_shapes(row: Operator) -> str:
    listed = ["\N{MULTIPLICATION SIGN}".join(map(str, shape)) for shape in row.shapes or ()]
    return ", ".join(listed[:SHOWN_SHAPES]) + (", \u2026" if len(listed) > SHOWN_SHAPES else "")


def small_figure(value: float) -> str:
    return units.figure(value) if value >= MIN_FIGURE else f"<{MIN_FIGURE}"


def tflops(row: Operator) -> str:
    rate = (row.flops_per_s or 0) / 1e12
    return ("\u2264 " if row.upper_bound and rate >= MIN_FIGURE else "") + small_figure(rate) if rate else ""


def operator_roof(row: Operator) -> str:
    """What limits it, and how near it comes."""
    if not row.flops and not row.bytes:
        return "work unknown"
    if row.bound is None:
        return ""
    if row.bound == "cache":
        return "faster than DRAM"
    peak = "DRAM bandwidth" if row.bound == "dram" else f"the {(row.precision or '').upper()} peak"
    if row.roof_share is None:
        return f"above {peak}"
    return f"{'at most ' if row.upper_bound else ''}{units.percent(row.roof_share)} of {peak}"


def operator_coverage(diagnosis: DiagnosisFields) -> str:
    roofs = diagnosis.operator_roofline
    assert roofs is not None
    share = units.percent(roofs.modelled_share)
    text = f"FLOPs and bytes are modelled from shapes, for {share} of the GPU's working time."
    if roofs.outside_share >= MIN_NAMED_SHARE:
        text += f" {units.percent(roofs.outside_share)} of the working time is launched outside any operator."
    if not roofs.peak_flops_per_s or not roofs.peak_bytes_per_s:
        text += " For roofs, give --peak-tflops and --peak-gb-per-s."
    return text


def mfu(diagnosis: DiagnosisFields) -> str | None:
    """The sentence on MFU, unless the user gave the FLOPs, which puts it at the top."""
    metrics = diagnosis.utilisation.rungs if diagnosis.utilisation else ()
    found = next((metric for metric in metrics if metric.id == "mfu" and metric.value is not None), None)
    if found is None or {"flops-per-step", "parameters"} & diagnosis.options.keys():
        return None
    return f"MFU is {units.percent(found.value or 0)} of {found.source}. {found.reading}"


def shows_code(diagnosis: DiagnosisFields) -> bool:
    """Ranges alone have a table of their own."""
    return any(line.place.origin != "range" for line in diagnosis.lines)


def lines_note(diagnosis: DiagnosisFields, row_count: int | None = None) -> str:
    note = "Shares of the window, estimated from evenly spread moments. Each goes to your innermost frame."
    note += " Idle time includes the wait for a launch to start."
    window_ns = max(sum(diagnosis.ledger_ns.values()), 1)
    if not any(line.gpu_ns for line in diagnosis.lines):
        note += " The trace has too few stacks of launches to give a place its GPU time."
    elif (
        rest := 1 - sum(line.gpu_ns + line.idle_ns for line in diagnosis.lines[:row_count]) / window_ns
    ) >= MINOR_SHARE:
        note += f" For {units.percent(rest)} of the window, the place is unknown or costs too little to list."
    is_exact = diagnosis.capture.profiler == "nsys" or not any(line.place.line for line in diagnosis.lines)
    return note if is_exact else f"{note} A recent PyTorch profiler gives the line at which a function begins."
