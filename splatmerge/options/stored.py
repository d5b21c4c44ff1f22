"""The records of a run's options: config.yaml, and the reference's cfg_args. Neither is run as code."""

import ast
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from splatmerge.utils.atomic import write_text
from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_input
from splatmerge.utils.log import log

CFG_ARGS = "cfg_args"
CONFIG = "config.yaml"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 20  # a real one has a few kilobytes; anything this large is some other file

# How a run read its scene if its config.yaml is older than these options.
BEFORE_OPTIONS = {"masks": "background", "ignore_split_files": True, "ignore_unlisted_masks": True}
# And how it trained.
IMPLIED = {"spz_axes": "ply", "adam_beta2": 0.999, "rms_share": 0.0, "viewer": "reference", **BEFORE_OPTIONS}
IMPLIED_ROUNDS = {"merge_rounds": 10, "merge_share": 0.5}  # if it reduced

# What the reference's scripts expect to find in cfg_args, in its order.
CFG_ARGS_KEYS = (
    "sh_degree",
    "source_path",
    "model_path",
    "images",
    "depths",
    "resolution",
    "white_background",
    "train_test_exp",
    "data_device",
    "eval",
)


class Hints(NamedTuple):
    """What the user says of a NeST splatting model whose folder does not."""

    yaml: Path | None = None
    method: str | None = None


NO_HINTS = Hints()


def read_cfg_args(path: Path) -> dict[str, Any]:
    """The keywords of the text `Namespace(key=value, ...)`. Values that are not literals are passed over."""
    # The reference writes it in the locale's encoding, which only the paths of that machine depend on.
    text = _read_bytes(path).decode("utf-8-sig", errors="replace")
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        call = None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == "Namespace"):
        raise UserError(
            f"{path} is not of the form Namespace(key=value, ...). "
            "Correct it, or remove it and give the options as flags."
        )
    values = {}
    for keyword in call.keywords:
        try:
            value = ast.literal_eval(keyword.value)
        except (ValueError, TypeError, RecursionError):
            continue  # forks store objects here, such as device(type='cuda')
        if isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value:
            log.warning("%s in %s is not UTF-8 text, and is passed over.", keyword.arg, path)
        elif keyword.arg is not None and value is not None:
            values[keyword.arg] = value
    return values


def write_cfg_args(folder: Path, values: Mapping[str, Any]) -> None:
    """Write the file that the reference's render.py and viewers read."""
    keywords = ", ".join(f"{key}={values[key]!r}" for key in CFG_ARGS_KEYS)
    write_text(folder / CFG_ARGS, f"Namespace({keywords})")


def read_yaml(path: Path) -> dict[str, Any]:
    """The options in a YAML file, without the header that `write_config` adds."""
    return {
        key: value for key, value in _read_mapping(path).items() if key not in ("format_version", "command")
    }


def read_options(path: Path, dropped: Container[str] = ()) -> dict[str, Any]:
    """As `read_yaml`. A run's config.yaml gains the options that came later, and loses the `dropped` ones."""
    values, command = read_yaml(path), _read_mapping(path).get("command")
    if command not in ("train", "merge"):
        return values
    reduces = command == "merge" or values.get("target_points") or values.get("max_bytes")
    values = IMPLIED | (IMPLIED_ROUNDS if reduces else {}) | values
    return {name: value for name, value in values.items() if name not in dropped}


def is_nest_yaml(path: Path) -> bool:
    """Whether the file is a configuration of NeST splatting, which has sections where ours has options."""
    try:
        return isinstance(read_yaml(path).get("encoding"), dict)
    except UserError:
        return False


def write_config(folder: Path, command: str, values: Mapping[str, Any]) -> None:
    """Write a run's whole configuration, in a form that --yaml accepts."""
    document = {"format_version": FORMAT_VERSION, "command": command}
    document |= {name: _plain(value) for name, value in values.items()}
    import yaml

    write_text(folder / CONFIG, yaml.safe_dump(document, sort_keys=False, default_flow_style=False))


def stored_command(folder: Path) -> str | None:
    """The command that made a run folder; None if some other program did."""
    if not (folder / CONFIG).is_file():
        return None
    try:
        document = _parse_yaml(folder / CONFIG)
    except UserError:
        # Other trainers keep a config.yaml too, often with Python tags. Only ours is worth an error.
        if b"format_version:" in _read_bytes(folder / CONFIG):
            raise
        return None
    if isinstance(document, dict) and "format_version" in document and "command" in document:
        return str(document["command"])
    return None


def read_stored(folder: Path) -> dict[str, Any]:
    """What a model folder records of its options, unchecked; config.yaml overrides cfg_args."""
    values = read_cfg_args(folder / CFG_ARGS) if (folder / CFG_ARGS).is_file() else {}
    return BEFORE_OPTIONS | values | read_yaml(folder / CONFIG) if stored_command(folder) else values


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return dict(value)
    return str(value) if isinstance(value, Path) else value


def _read_mapping(path: Path) -> dict[str, Any]:
    document = _parse_yaml(path)
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold `name: value` lines, one for each option.")
    version = document.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has a format newer than version {FORMAT_VERSION}. Upgrade splatmerge to read it."
        )
    return {str(key): value for key, value in document.items()}


def _parse_yaml(path: Path) -> Any:
    import yaml  # only now, as most commands read none

    try:
        return yaml.safe_load(_read_bytes(path).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path} is not UTF-8 text: see line {line}. Save it as UTF-8, not Windows-1252 or UTF-16."
        ) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not plain YAML: {error}") from error


def _read_bytes(path: Path) -> bytes:
    note_input(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is too large to be a file of options (the limit is {MAX_BYTES:,} bytes).")
    return data
