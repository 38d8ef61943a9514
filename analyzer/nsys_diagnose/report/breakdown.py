"""The breakdown of compute, laid out for the views: the table of families and passes, and the tree."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.core import units
from nsys_diagnose.model.breakdown import Caller, ComputeBreakdown, ComputePart, LaunchShape, Pass, TreeNode
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.report.assets import LABELS

MIN_LISTED_SHARE = 0.005  # of the compute, in the Markdown and the legend
MIN_OVERLAP_SHARE = 0.01  # less does not change a figure of three digits
OPEN_SHARE = 0.1  # a node of this share starts unfolded
MARKDOWN_NODES = 12  # rows that still fit a ticket
MARKDOWN_NODE_SHARE = 0.03
EVERY_STEP_SHARE = 0.95
CALLER_RANGES = 3  # the innermost say most


class Total(NamedTuple):
    key: str
    time_ns: int
    share: float


class Cell(NamedTuple):
    """A node with its place in the icicle chart, as shares of the width."""

    index_in_tree: int
    node: TreeNode
    left: float
    width: float
    opens: bool


def colour(family: str | None) -> str:
    return LABELS["family_colours"].get(family or "") or colour(Family.OTHER)


def family_name(family: str) -> str:
    return LABELS["families"].get(family, family)


def pass_name(key: str) -> str:
    return LABELS["passes"].get(key, key)


def node_name(node: TreeNode) -> str:
    return LABELS["unnamed_nodes"][node.kind] if node.name is None else node.name


def rarity(compute: ComputeBreakdown, node: TreeNode) -> str:
    """A range that only some steps have is longer than its time for the average step. One around several is not."""
    if not (compute.gpu_steps and node.depth == 1 and node.kind == "range"):
        return ""
    share = node.count / compute.gpu_steps
    is_in_one = node.total_ns / compute.total_ns <= share + (1 - EVERY_STEP_SHARE)
    return f" (in {units.percent(share)} of the steps)" if is_in_one and share < EVERY_STEP_SHARE else ""


def _totals(compute: ComputeBreakdown, keyed: Iterable[tuple[str, ComputePart]]) -> list[Total]:
    times_ns: Counter[str] = Counter()
    for key, part in keyed:
        times_ns[key] += part.total_ns
    return [Total(key, time_ns, time_ns / compute.total_ns) for key, time_ns in times_ns.items()]


def families(compute: ComputeBreakdown) -> list[Total]:
    """The time of each family, the largest first."""
    return sorted(_totals(compute, ((part.family, part) for part in compute.parts)), key=lambda total: -total.time_ns)


def listed_families(compute: ComputeBreakdown) -> list[Total]:
    return [total for total in families(compute) if total.share >= MIN_LISTED_SHARE]


def passes(compute: ComputeBreakdown) -> list[Total]:
    """The time of each pass. Empty if none is known."""
    totals = _totals(compute, ((part.pass_name, part) for part in compute.parts))
    return totals if any(total.key != Pass.UNKNOWN.name.lower() for total in totals) else []


def columns(compute: ComputeBreakdown) -> list[Total]:
    """The passes, unless one would only repeat the total."""
    return found if len(found := passes(compute)) > 1 else []


def says_something(compute: ComputeBreakdown | None) -> bool:
    """A program of hand-written kernels has one grey bar."""
    return compute is not None and bool(passes(compute) or any(part.family != Family.OTHER for part in compute.parts))


def time(compute: ComputeBreakdown, time_ns: int) -> str:
    """A time in words, for one step where there are steps."""
    return units.duration(time_ns / (compute.gpu_steps or 1)) if time_ns else ""


def count(compute: ComputeBreakdown, number: int) -> str:
    return units.figure(number / (compute.gpu_steps or 1)) if number else ""


def crossed(compute: ComputeBreakdown, family: str, pass_key: str) -> str:
    return time(compute, sum(p.total_ns for p in compute.parts if (p.family, p.pass_name) == (family, pass_key)))


def basis(diagnosis: DiagnosisFields) -> str:
    """What the times are of."""
    several = len(diagnosis.devices) > 1
    if diagnosis.compute and diagnosis.compute.gpu_steps:
        return "per step, on the average GPU" if several else "per step"
    return "in the window, over all GPUs" if several else "in the window"


def only_pass(compute: ComputeBreakdown) -> str | None:
    if compute.forward_only:
        return "Forward only: the window holds no backward pass and no optimizer."
    return f"All of it is {pass_name(found[0].key)}." if len(found := passes(compute)) == 1 else None


def notes(compute: ComputeBreakdown) -> list[str]:
    """How far the breakdown can be trusted."""
    by_evidence = defaultdict(list)
    for key, kinds in compute.pass_evidence.items() if columns(compute) else ():
        by_evidence[" and ".join(LABELS["pass_evidence"][kind] for kind in reversed(kinds))].append(pass_name(key))
    told = "".join(f"; {', '.join(names)} by {evidence}" for evidence, names in by_evidence.items())
    lines = [f"Kernel families are recognised by the kernels' names{told}."]
    if any(part.family == Family.CONVOLUTION for part in compute.parts):
        lines.append(
            "Convolution includes FFT and Winograd transforms, and the products of any convolution operator on record."
        )
    if any(part.family == Family.GRAPH for part in compute.parts):
        lines.append("A graph that was traced whole hides its kernels: capture with `--cuda-graph-trace=node`.")
    if compute.overlapped_ns >= MIN_OVERLAP_SHARE * compute.total_ns:
        more = units.percent(compute.overlapped_ns / compute.total_ns)
        lines.append(f"Kernels that ran at once share that time equally; their durations add up to {more} more.")
    return lines


def cells(compute: ComputeBreakdown) -> list[Cell]:
    parents = {node.parent for node in compute.tree}
    filled_ns: dict[int | None, int] = {None: 0}
    placed = []
    for index, node in enumerate(compute.tree):
        left_ns = filled_ns[index] = filled_ns[node.parent]
        filled_ns[node.parent] += node.total_ns
        opens = index in parents or bool(node.kernels or node.repetitions)
        placed.append(Cell(index, node, left_ns / compute.total_ns, node.total_ns / compute.total_ns, opens))
    return placed


def rest_ns(node: TreeNode) -> int:
    """What the rows of its ranges and its main kernels leave of a node."""
    return node.self_ns - sum(kernel.total_ns for kernel in node.kernels)


def starts_open(compute: ComputeBreakdown, cell: Cell) -> bool:
    """A large node does, unless there is nothing but kernels under it."""
    return cell.width >= OPEN_SHARE and any(node.parent == cell.index_in_tree for node in compute.tree)


def main_nodes(compute: ComputeBreakdown) -> list[TreeNode]:
    """The top of the tree, without the root."""
    large = [cell for cell in cells(compute)[1:] if cell.width >= MARKDOWN_NODE_SHARE]
    kept = sorted(large, key=lambda cell: (-cell.width, cell.node.depth))[:MARKDOWN_NODES]
    return [cell.node for cell in sorted(kept, key=lambda cell: cell.index_in_tree)]


def shape_text(shape: LaunchShape) -> str:
    grid, block = (
        "\N{MULTIPLICATION SIGN}".join(map(str, dims)).removesuffix(
            "\N{MULTIPLICATION SIGN}1" * (2 if dims[1] == 1 else 1)
        )
        for dims in (shape.grid, shape.block)
    )
    shared = f", {units.size(shape.shared_bytes)} shared" if shape.shared_bytes else ""
    return f"grid {grid}, block {block}, {shape.registers} registers{shared}"


def caller_text(caller: Caller) -> str:
    cut = ["\N{HORIZONTAL ELLIPSIS}"] if len(caller.path) > CALLER_RANGES else []
    path = " > ".join([*cut, *caller.path[-CALLER_RANGES:]]) or "outside all ranges"
    return path if caller.pass_name == Pass.UNKNOWN.name.lower() else f"{path} ({pass_name(caller.pass_name)})"
