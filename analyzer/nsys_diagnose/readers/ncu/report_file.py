"""Read an .ncu-rep file through NVIDIA's `ncu-report` package, which is an optional extra."""

from importlib import import_module
from pathlib import Path

from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers.ncu.csv_file import EXPORT_AGAIN
from nsys_diagnose.readers.ncu.launches import RawLaunch, RawLaunches


def read_report(path: Path, shown: Path) -> RawLaunches:
    try:
        ncu_report = import_module("ncu_report")
    except ImportError:
        raise InputError(f"{shown} needs the ncu-report package: pip install ncu-report, or {EXPORT_AGAIN}") from None
    # The package reports no errors: a damaged file loads, and has nothing in it.
    report, found = ncu_report.load_report(str(path)), RawLaunches()
    for range_number in range(report.num_ranges()):
        actions = report.range_by_idx(range_number)
        for action in map(actions.action_by_idx, range(actions.num_actions())):
            cells = {}
            for name in action.metric_names():
                metric = action.metric_by_name(name)
                value = metric.value()
                cells[name] = (f"{value:.6f}" if isinstance(value, float) else str(value), metric.unit() or "")
            found.add(RawLaunch(0, {"kernel name": action.name(action.NameBase_DEMANGLED)}), cells)
    if not found.launches:
        raise InputError(f"{shown} is damaged or holds no launches; copy it again, or profile again")
    return found
