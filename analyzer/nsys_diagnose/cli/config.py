"""Options from a TOML file. Its keys are the long flags; the command line wins over it."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from nsys_diagnose.cli.common import PATH, plain_errors
from nsys_diagnose.model.errors import OptionError
from nsys_diagnose.readers.formats import decode

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20
_RESPELLINGS: dict[str, Callable[[str], str]] = {
    "max-share": lambda limit: re.sub(r"^[^=]*", lambda cause: cause[0].lower().replace("-", "_"), limit),
    "what-if": lambda change: re.sub(r"^(?!sync:)(.*=.*)x$", r"\1", re.sub(r"^kernel\b", "kernels", change.strip())),
}


def _options(commands: Iterable[click.Command]) -> dict[str, click.Option]:
    options = [option for command in commands for option in command.params if isinstance(option, click.Option)]
    return {max(option.opts, key=len).lstrip("-"): option for option in options if not option.is_eager}


def _read(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
            raise OptionError(f"{path} is {'not a settings file' if path.exists() else 'missing'}; check the path")
        return tomllib.loads(decode(path.read_bytes()).replace("\r\n", "\n"))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}; mend that line") from error


def _items(key: str, value: Any) -> list[Any]:
    """The values of an option that takes several."""
    if isinstance(value, dict) and key in ("max-share", "gpu-price", "gpu-hours", "label"):
        return [f"{name}={number}" for name, number in value.items()]
    return value if isinstance(value, list) else [value]


def _upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """The one step for stored files, which may have spellings that the command line no longer takes."""
    settings = {key.replace("_", "-"): value for key, value in settings.items()}
    for key, respelt in _RESPELLINGS.items():
        if key in settings:
            settings[key] = [respelt(item) if isinstance(item, str) else item for item in _items(key, settings[key])]
    return settings


def _value(path: Path, key: str, option: click.Option, value: Any) -> Any:
    """The value as command-line text, so that click validates it like a typed option."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise OptionError(f"{path}: {key} must be true or false")
        return value
    several = option.multiple or option.nargs > 1
    items = _items(key, value) if several else [value]
    if any(isinstance(item, bool) or not isinstance(item, str | int | float) for item in items):
        raise OptionError(f"{path}: {key} must be {'a list of texts or numbers' if several else 'one text or number'}")
    texts = [str(path.parent / str(item)) if option.type is PATH else str(item) for item in items]
    return texts if several else texts[0]


def _is_for_another_command(key: str, accepted: dict[str, click.Option], settings: dict[str, Any]) -> bool:
    """A report's name is no batch's folder, and the limit against the file's own baseline is none on a comparison.

    A cluster that is named for batches is not asked to read every single trace.
    """
    if key == "scheduler":
        return not accepted["output"].required
    if key == "max-regression":
        return "baseline" in settings and "baseline" not in accepted
    return key == "output" and accepted[key].required


def _load(context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    if path is None:
        return None
    with plain_errors():
        settings = _upgraded(_read(path))
        if (version := settings.pop("version", CONFIG_VERSION)) not in (CONFIG_VERSION, str(CONFIG_VERSION)):
            raise OptionError(f"{path} has settings of version {version}; upgrade nsys-diagnose")
        # One file serves all the commands, which `main` passes as `obj`: each takes the keys that it has.
        known, accepted = _options(context.obj), _options([context.command])
        context.default_map = {}
        for key, value in settings.items():
            if key not in known:
                near = difflib.get_close_matches(key.lower(), known, 1)
                hint = f"did you mean {near[0]}?" if near else "keys are the long flags, with no [section]"
                raise OptionError(f"{path}: there is no option {key!r}; {hint}")
            if key in accepted and not _is_for_another_command(key, accepted, settings):
                context.default_map[str(accepted[key].name)] = _value(path, key, accepted[key], value)
    return path


config_option = click.option(
    "--config", type=PATH, is_eager=True, callback=_load, help="A TOML file of options, by their long names."
)
