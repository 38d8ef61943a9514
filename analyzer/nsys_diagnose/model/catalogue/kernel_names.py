"""Readable names for kernels whose demangled names run to thousands of characters."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

_ANONYMOUS = re.compile(r"(\(anonymous namespace\)|(?<!\w)<unnamed>|unnamed>)::")
_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*\b(?!::[A-Za-z])")  # but not a namespace
# Wrappers whose name says nothing: the operation is in their template arguments.
_GENERIC = re.compile(
    r"^(\w*elementwise_kernel\w*|_?kernel\d?(_agent)?|reduce_kernel|multi_tensor_apply_kernel)$", re.I
)
_PLUMBING = re.compile(
    r"^(gpu_\w*kernel\w*|\w*TensorIterator\w*|[AB]?(Unary|Binary)Functor|ReduceOp|func_wrapper_t|\w*ListMetadata"
    r"|\w*OffsetCalculator|(Load|Store)With\w+|BinaryOp\w+Functor|operator|lambda|instance|unsigned|double|float"
    r"|native|detail|const|BFloat16|Params|array|Array|cutlass|\w*_internal)$"
)
MIN_HINT_CHARS = 5  # shorter identifiers are types and namespaces: int, c10, T1
MAX_SHORT_CHARS = 80  # what a table cell shows without wrapping twice


def function_name(full: str) -> str:
    """The qualified name, without return type, template arguments or parameters."""
    head = re.split(r"[<(\[]", _ANONYMOUS.sub("", full).removeprefix("std::enable_if<"), maxsplit=1)[0].strip()
    if full.startswith("std::enable_if<") and (returned := re.search(r">::type ([\w:]+)", full)):
        head = returned[1]
    return head.removeprefix("void ").strip() or full


def qualified_name(full: str) -> str:
    """Like `function_name`, but also reads a name that was left mangled: `_ZN3cub4ScanI...` is `cub::Scan`."""
    if not (start := re.match(r"_Z(N?)L?(?=\d)", full)):
        return function_name(full)
    parts: list[str] = []
    rest = full[start.end() :]
    while (start[1] or not parts) and (length := re.match(r"\d{1,4}", rest)):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(parts)


def _short(full: str) -> str:
    if not re.match(r"(void |std::enable_if<)|[\w:]+(<.*>)?\(.*\)$", full):
        return full[:MAX_SHORT_CHARS]
    name = function_name(full).rsplit("::", 1)[-1]
    if _GENERIC.match(name):
        words = _IDENTIFIER.findall(_ANONYMOUS.sub("", full).partition(name)[2])
        hints = [word for word in words if len(word) >= MIN_HINT_CHARS and not _PLUMBING.match(word)]
        if hints:
            name = f"{name}<{hints[0]}>"
    return name[:MAX_SHORT_CHARS]


def short_names(full_names: Iterable[str]) -> dict[str, str]:
    """A short name for each full one. No two are equal: variants of one kernel are numbered in name order."""
    shorts = {full: _short(full) for full in sorted(set(full_names))}
    uses = Counter(shorts.values())
    seen: defaultdict[str, int] = defaultdict(int)
    for full, short in shorts.items():
        if uses[short] > 1:
            seen[short] += 1
            shorts[full] = f"{short} #{seen[short]}"
    return shorts


def without_parameters(name: str) -> str:
    """The name, less the parenthesised list that ends it."""
    depth = 0
    for position in range(len(name) - 1, -1, -1) if name.endswith(")") else ():
        depth += {")": 1, "(": -1}.get(name[position], 0)
        if depth == 0:
            return name[:position]
    return name


@cache
def join_key(name: str) -> tuple[str, ...]:
    """A key that is equal for a kernel's names in Nsight Systems and in Nsight Compute.

    Nsight Compute drops namespaces and casts, and unbalances brackets.
    """
    text = without_parameters(_ANONYMOUS.sub("", name).strip())
    text = re.sub(r"\b\w+::", "", re.sub(r"\([\w :]+\)(?=-?\d)", "", text))
    words = (re.sub(r"^(\d+)[ulUL]+$", r"\1", word) for word in re.findall(r"\w+", text))
    return tuple({"true": "1", "false": "0"}.get(word, word) for word in words if word not in ("void", "const"))
