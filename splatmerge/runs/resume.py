"""--resume: the options and the checkpoint that a run goes on from."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from splatmerge.options.blocks import WHERE
from splatmerge.options.option import as_typed
from splatmerge.options.parser import Command, Configuration
from splatmerge.options.stored import CONFIG, read_options, stored_command
from splatmerge.pipeline.job import Interrupted
from splatmerge.pipeline.task import History
from splatmerge.runs.folder import RunFolder
from splatmerge.scene.camera_json import CAMERAS, cameras_of, read_cameras_json
from splatmerge.scene.cameras import Camera
from splatmerge.scene.model_io import read_checkpoint
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

# These concern one call alone: --yaml OUT/config.yaml must not repeat them.
NOT_STORED = frozenset({"resume", "overwrite", "quiet", "tag_output"}) | WHERE

# Options that say where things are or what is reported, and so may differ when a run goes on.
MAY_CHANGE = NOT_STORED | {
    "source_path",
    "model_path",
    "device",
    "data_device",
    "test_iterations",
    "save_iterations",
    "checkpoint_iterations",
    "checkpoint_minutes",
    "allow_mismatch",
    *("export", "pack_iterations", "sog_version", "spz_version"),
    *("tensorboard", "lpips", "vgg_weights"),
}


def decisive_options(command: Command, values: Mapping[str, Any]) -> dict[str, Any]:
    """The options that decide a run's result."""
    return {
        n: values[n] for n, option in command.options.items() if not option.ignored and n not in MAY_CHANGE
    }


def resumed_config(config: Configuration, folder: RunFolder) -> Configuration:
    """The options of the run in `folder`. Flags may repeat them, but not change the result."""
    source, command = folder.path / CONFIG, stored_command(folder.path)
    if command != config.command.name:
        raise UserError(f"{folder.path} holds a run of {command}. Resume it with that command.")
    values = read_options(source)
    config.command.refuse_stored_code(values, config.given, source)
    stored = replace(config, given=frozenset()).with_stored(values, source)
    asked = {
        name: value
        for name, value in decisive_options(config.command, config.values).items()
        if name in config.given
    }
    start, stored_start = asked.get("start_checkpoint"), stored.values["start_checkpoint"]
    if start and stored_start and Path(stored_start).is_relative_to(start):
        del asked["start_checkpoint"]  # the run stored the file that it found in this folder
    if changes := _changes(asked, stored.values):
        raise UserError(
            f"--resume cannot change {changes}. Leave that out, or start a new run from this one's model "
            "with --start_checkpoint and another -m."
        )
    changed = {name: config.values[name] for name in config.given & MAY_CHANGE | {"model_path"}}
    return replace(stored.with_values(**changed), given=config.given | (values.keys() & config.values.keys()))


def newest_checkpoint(folder: RunFolder, config: Configuration, after_step: int) -> Interrupted | None:
    """The newest readable checkpoint above `after_step`; None if the run stopped before its first."""
    steps = [step for step in folder.checkpoint_steps() if step > after_step]
    for step in reversed(steps):
        try:
            gaussians, _, state = read_checkpoint(folder.checkpoint(step))
        except UserError as error:
            if step == steps[0]:
                raise
            log.warning(f"{error} Trying the checkpoint before it.")
            continue
        if not state.keys() >= {"command", "options", "views", "loop", "run"}:
            raise UserError(f"{folder.checkpoint(step)} has no run's state. Use it as --start_checkpoint.")
        if changes := _changes(decisive_options(config.command, config.values), state["options"]):
            raise UserError(
                f"{folder.checkpoint(step)} does not go with its {CONFIG}, which changes {changes}. "
                "Undo the change, or start a new run from the checkpoint with --start_checkpoint."
            )
        history = History(**{name: value for name, value in state["run"].items() if name in vars(History())})
        return Interrupted(gaussians, state, history, _stored_cameras(state, folder))
    return None


def _stored_cameras(state: Mapping[str, Any], folder: RunFolder) -> list[Camera]:
    """The run's cameras in the user's frame. Early checkpoints have none, and leave them to cameras.json."""
    if "cameras" in state:
        return cameras_of(state["cameras"], "The checkpoint")
    with suppress(UserError):
        return read_cameras_json(folder.path / CAMERAS)
    return []


def _changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> str:
    differing = (name for name in new if name in old and new[name] != old[name])
    return ", ".join(f"--{name} from {as_typed(old[name])} to {as_typed(new[name])}" for name in differing)
