"""Readable names for kernels whose demangled names run to thousands of characters."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from nsys_diagnose.catalogue.table import load

_ANONYMOUS = re.compile(r"(\(anonymous namespace\)|(?<!\w)<unnamed>|unnamed>)::")
_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*\b(?!::[A-Za-z])")  # but not a namespace
_NAMES = load("short_names")
_GENERIC = re.compile(f"^({_NAMES.regex('wrapper')})$", re.I)
_PLUMBING, _PLAIN_NAMESPACE = (re.compile(f"^({_NAMES.regex(key)})$") for key in ("plumbing", "plain_namespace"))
_BOILERPLATE = _NAMES.regex("boilerplate")
_CAST = re.compile(r"\((?!anonymous)[\w :]+\)(?=-?\d)|\(instance \d+\)|\bT\d+\b")
_TYPE = re.compile(r"^(float2?|double2?|_*half|Half|BFloat16|__nv_bfloat16|bool|char|short|int|long)$")
MAX_MARKS = 3  # words that tell variants apart; past that, a number is as good
MIN_HINT_CHARS = 5  # shorter identifiers are types and namespaces: int, c10, T1
MAX_SHORT_CHARS = 80  # what a table cell shows without wrapping twice


def function_name(full: str) -> str:
    """The qualified name, without return type, template arguments or parameters."""
    head = re.split(r"[<(\[]", _ANONYMOUS.sub("", full).removeprefix("std::enable_if<"), maxsplit=1)[0].strip()
    if full.startswith("std::enable_if<") and (returned := re.search(r">::type ([\w:]+)", full)):
        head = returned[1]
    return head.removeprefix("void ").strip() or full


def method_name(full: str) -> str:
    """Like `function_name`, but a method of a template keeps its own: `Grid<float>::resize(int)` is `Grid::resize`."""
    while (plain := re.sub(r"(?<=\w)<[^<>]*>", "", full)) != full:
        full = plain
    return function_name(full)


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


def _clipped(name: str) -> str:
    name = re.sub(_BOILERPLATE, "", name) if len(name) > MAX_SHORT_CHARS else name
    return name[:MAX_SHORT_CHARS]


def _source_names(mangled: str) -> Iterator[str]:
    """The identifiers of a mangled name, each after its length. One that another follows at once is a namespace."""
    while length := re.search(r"(?<![\dS])(?<!L[a-z])[1-9]\d{0,3}(?=[A-Za-z_])", mangled):
        end = length.end() + int(length[0])
        word, mangled = mangled[length.end() : end], mangled[end:]
        if not mangled[:1].isdigit():
            yield word


def _short(full: str) -> str:
    if re.match(r"_ZN?L?\d", full):  # the profiler could not demangle it
        words = [*_source_names(full)]
        return _short(f"void {words[0]}<{', '.join(words[1:])}>()") if words else _clipped(full)
    if not re.match(r"(void |std::enable_if<)|[\w:]+(<.*>)?\(.*\)$", full):
        return _clipped(full)
    *namespaces, name = function_name(full).split("::")
    if not _GENERIC.match(name):
        return _clipped(name)
    arguments = _ANONYMOUS.sub("", full).partition("::".join([*namespaces, name]))[2]
    if re.fullmatch(r"kernel\d?", name):
        # The operation is a namespace: the function's own, or that of its traits.
        traits = re.match(r"<([\w:]+)::Kernel_traits", arguments)
        spaces = [
            space for space in (traits[1].split("::") if traits else namespaces) if not _PLAIN_NAMESPACE.match(space)
        ]
        if spaces:
            return _clipped("::".join([*spaces[-2:], name]))
    hints = [
        word for word in _IDENTIFIER.findall(arguments) if len(word) >= MIN_HINT_CHARS and not _PLUMBING.match(word)
    ]
    return _clipped(f"{name}<{hints[0]}>" if hints else name)


def _marks(full: str) -> list[tuple[str, object]]:
    """What could tell a variant from others, the most telling first: types, other words, then template arguments."""
    text = _CAST.sub("", _ANONYMOUS.sub("", full))
    words = list(dict.fromkeys(_IDENTIFIER.findall(text) if re.search(r"[<(]", text) else text.split("_")))
    types = [word for word in words if _TYPE.match(word)]
    others = [word for word in words if not (_TYPE.match(word) or _PLUMBING.match(word) or word in ("true", "false"))]
    others += [word for word in words if re.fullmatch(r"\w+Functor|\w+WithCast", word)]  # by a scalar; with a cast
    values = re.findall(r"(?<=[<,]) ?(-?\d+|true|false)[ul]*(?=[,>])", text)
    return [*((word, None) for word in (*types, *others)), *((value, place) for place, value in enumerate(values))]


def _told_apart(variants: dict[str, list[tuple[str, object]]], room: int) -> dict[str, list[str]]:
    """For each variant, the first mark that not all have; then, among those that this leaves alike, the next."""
    if len(variants) < 2 or not room:
        return {full: [] for full in variants}
    shared = set.intersection(*map(set, variants.values()))
    alike = defaultdict(list)
    for full, marks in variants.items():
        alike[next((mark for mark in marks if mark not in shared), None)].append(full)
    return {
        full: [*(mark[:1] if mark else ()), *later]
        for mark, fulls in alike.items()
        for full, later in _told_apart({full: variants[full] for full in fulls}, room - 1).items()
    }


def _alike(shorts: dict[str, str]) -> list[list[str]]:
    by_short = defaultdict(list)
    for full, short in shorts.items():
        by_short[short].append(full)
    return [fulls for fulls in by_short.values() if len(fulls) > 1]


def short_names(full_names: Iterable[str]) -> dict[str, str]:
    """A short name for each full one. No two are equal: variants get what differs in brackets, or else a number."""
    shorts = {full: _short(full) for full in sorted(set(full_names))}
    for fulls in _alike(shorts):
        for full, marks in _told_apart({full: _marks(full) for full in fulls}, MAX_MARKS).items():
            shorts[full] += f" [{', '.join(marks)[:MAX_SHORT_CHARS]}]" if marks else ""
    while alike := _alike(shorts):
        shorts |= {full: f"{shorts[full]} #{number}" for fulls in alike for number, full in enumerate(fulls, 1)}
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
    """A key that is equal for a kernel's names in a trace and in Nsight Compute.

    Nsight Compute drops namespaces and casts, and unbalances brackets. The PyTorch profiler uses the C++ runtime's
    demangler, which numbers lambdas with `#`, and spells out the `T1` of parameters and return types.
    """
    text = without_parameters(_ANONYMOUS.sub("", name).strip())
    text = re.sub(r"^(std::)?enable_if<.*?>::type ", "", text)
    text, removed = re.sub(r"\b\w+::", "", re.sub(r"\(instance (\d+)\)", r"#\1", text)), 1
    while removed:
        text, removed = re.subn(r"\([^()]*\)", " ", text)
    words = (re.sub(r"^(\d+)[ulUL]+$", r"\1", word) for word in re.findall(r"\w+", text))
    return tuple({"true": "1", "false": "0"}.get(word, word) for word in words if word not in ("void", "const"))
