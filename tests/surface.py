"""What callers can rely on, as plain data: names, signatures, flags, ids, columns and JSON fields.

To record a release, run this from its checkout: PYTHONPATH=. python tests/surface.py > tests/stored/surface-N.json
"""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import nsys_diagnose

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = {"diagnose": [], "compare": ["compare"], "batch": ["batch"]}
DOCUMENTS = ("result", "comparison")
FRAMES = ("gaps_frame", "steps_frame", "kernels_frame")


def exports():
    values = {name: getattr(nsys_diagnose, name) for name in nsys_diagnose.__all__}
    return {name: "class" if inspect.isclass(value) else type(value).__name__ for name, value in values.items()}


def _classes():
    return {name: getattr(nsys_diagnose, name) for name, kind in exports().items() if kind == "class"}


def error_bases():
    return {
        name: [base.__name__ for base in kind.__mro__[1:-1]]
        for name, kind in _classes().items()
        if issubclass(kind, BaseException)
    }


def _parameter(parameter):
    words = f"{parameter.kind.name.lower()} {parameter.name}"
    if parameter.default is parameter.empty:
        return words
    return f"{words}={'<callable>' if callable(parameter.default) else repr(parameter.default)}"


def signatures():
    """Each parameter as `kind name` or `kind name=default`. Annotations are free to change."""
    callables = {name: getattr(nsys_diagnose, name) for name, kind in exports().items() if kind == "function"}
    for name, kind in _classes().items():
        if not issubclass(kind, BaseException):
            callables[name] = kind
            for method, value in inspect.getmembers(kind, inspect.isroutine):
                if not method.startswith("_") or method == "_repr_html_":
                    callables[f"{name}.{method}"] = value
    return {
        name: list(map(_parameter, inspect.signature(value).parameters.values())) for name, value in callables.items()
    }


def flags(command):
    """From `--help`: each spelling of each flag, with how many values it takes, its default and its choices."""
    line = [sys.executable, "-m", "nsys_diagnose", *COMMANDS[command], "--help"]
    text = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    described = {}
    for spellings, values, words in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)((?: \S+)*)(.*(?:\n {8,}.*)*)", text, re.M):
        words = " ".join(words.split())
        traits = [f"takes {len(values.split())}", *re.findall(r"\[(default: .*?|required)\]", words)]
        if values.startswith(" ["):
            traits += [f"choice {choice}" for choice in values.strip(" []").split("|")]
        described |= dict.fromkeys(spellings.split(", "), traits)
    return described


def schema(document):
    return json.loads((ROOT / "docs" / f"{document}.schema.json").read_text(encoding="utf-8"))


def _schema_nodes(node, definitions, path):
    """Every place in a document, by its path, so that the names of the classes behind it do not matter."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    for choice in node.get("anyOf", ()):
        yield from _schema_nodes(choice, definitions, path)
    if "anyOf" not in node:
        yield path, node
    for name, child in node.get("properties", {}).items():
        yield from _schema_nodes(child, definitions, f"{path}.{name}")
    for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(node.get(keyword), dict):
            yield from _schema_nodes(node[keyword], definitions, path + suffix)


def _places(document):
    whole = schema(document)
    return list(_schema_nodes(whole, whole["$defs"], "$"))


def field_types(document):
    types = {}
    for path, node in _places(document):
        types.setdefault(path, set()).add(node.get("type") or {str: "string", int: "integer"}[type(node["enum"][0])])
    return {path: " or ".join(sorted(names)) for path, names in types.items()}


def field_choices(document):
    return {path: node["enum"] for path, node in _places(document) if "enum" in node}


def required_fields(document):
    return [f"{path}.{name}" for path, node in _places(document) for name in node.get("required", ())]


def frame_columns(diagnosis):
    return {
        frame: {name: str(dtype.base_type()) for name, dtype in getattr(diagnosis, frame)().schema.items()}
        for frame in FRAMES
    }


def describe():
    diagnosis = nsys_diagnose.diagnose(ROOT / "sample_traces" / "simulated-data-stall.sqlite")
    return {
        "exports": exports(),
        "error_bases": error_bases(),
        "signatures": signatures(),
        "flags": {command: flags(command) for command in COMMANDS},
        "finding_ids": sorted(check.id for check in diagnosis.checks),
        "causes": list(diagnosis.devices[0].ledger_ns),
        "frame_columns": frame_columns(diagnosis),
        "field_types": {document: field_types(document) for document in DOCUMENTS},
        "field_choices": {document: field_choices(document) for document in DOCUMENTS},
    }


if __name__ == "__main__":
    # One line for each short list keeps the file easy to read.
    text = json.dumps(describe(), indent=1)
    print(re.sub(r"\[\n[^{}\[\]]{,140}?\n *\]", lambda match: json.dumps(json.loads(match[0])), text))
