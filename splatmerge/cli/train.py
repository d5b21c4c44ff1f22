"""train.py and train_merge.py: a job in a run folder."""

import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from splatmerge.options.parser import Configuration
from splatmerge.options.run_name import tagged
from splatmerge.options.stored import stored_command
from splatmerge.options.train import MERGE
from splatmerge.pipeline.job import Job
from splatmerge.pipeline.models import as_path
from splatmerge.pipeline.resolving import check_early
from splatmerge.pipeline.run import run
from splatmerge.pipeline.scenes import Scene
from splatmerge.runs.checkpoints import Checkpoints, Stopped
from splatmerge.runs.folder import BEFORE_VIEWS, BLOCKS, REPORT, RunFolder
from splatmerge.runs.keeper import FolderKeeper
from splatmerge.runs.logs import text_log
from splatmerge.runs.outputs import FolderOutput
from splatmerge.runs.receipts import InputRecord, input_digests, require_same_input
from splatmerge.runs.report.report import Report
from splatmerge.runs.resume import newest_checkpoint, resumed_config
from splatmerge.runs.tensorboard_log import require_tensorboard
from splatmerge.scene.model_io.folders import find_model_file
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.ledger import note_own
from splatmerge.utils.log import log
from splatmerge.utils.progress import whole_job
from splatmerge.utils.signals import SIGNAL_STATUS
from splatmerge.utils.user_code import absolute_name
from splatmerge.utils.version import identity
from splatmerge.workers.blocks import Workers


def train(config: Configuration) -> int:
    config = _located(config)
    if not config.values["source_path"]:
        raise UserError("Name the scene with -s: a COLMAP, nerfstudio or Blender folder.")
    if config.nest_yaml and not config.values["start_checkpoint"]:
        raise UserError(
            f"{config.nest_yaml} is NeST splatting's, and serves only to open its models. To train one here, "
            "give --primitive surfel and --method."
        )
    return _run_in_folder(config)


def merge(config: Configuration) -> int:
    config = _located(config)
    if not config.values["start_checkpoint"]:
        raise UserError(
            "Name the model to merge with --start_checkpoint: a model folder, a PLY or a checkpoint."
        )
    return _run_in_folder(config)


def _run_in_folder(config: Configuration) -> int:
    """Lock the folder and see the run through. Returns the exit status."""
    values, folder = config.values, RunFolder(Path(config.values["model_path"]))
    check_early(config.command, config.chosen, photos=bool(values["source_path"]))  # before making a folder
    identity()  # now, as the source may be edited while the run goes on
    if values["tensorboard"]:
        require_tensorboard()
    if (device := choose_device(values["device"])).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    model = Path(values["start_checkpoint"]) if values["start_checkpoint"] else None
    with folder.locked(), text_log() as lines, ExitStack() as stack:
        if model and _resumes(config):
            require_same_input(folder, model)
        if _resumes(config) and folder.finished:
            (folder.path / BEFORE_VIEWS).unlink(missing_ok=True)  # a kill just after the summary leaves it
            log.info(f"The run in {folder.path} has finished already.")
            return 0
        input_step = _input_step(config, folder)
        if not _resumes(config) and not values["overwrite"]:
            folder.require_free(input_step)
        note_own(*(folder.checkpoint(step) for step in folder.checkpoint_steps() if step > input_step))
        stopped = newest_checkpoint(folder, config, input_step) if _resumes(config) else None
        earlier, output = stopped.state["run"] if stopped else {}, FolderOutput(folder)
        job = Job(
            config.command,
            config.chosen,
            model,
            Scene() if values["source_path"] else None,
            output,
            config.hints,
            resumes=stopped,
            host=lambda job: Workers(config, folder.path / BLOCKS, values["resume"], input_digests(job)),
        )
        report = Report(folder.path / REPORT, folder.path) if config.command is MERGE else None
        clears_after = None if stopped else input_step
        keeper = FolderKeeper(output, lines, report, earlier.get("metrics", ""), clears_after)
        stack.callback(keeper.close)
        record = [InputRecord(folder, model)] if model and not stopped else []
        try:
            with whole_job() as progress:
                run(
                    job,
                    [keeper, *record, Checkpoints(folder, keeper, earlier.get("kept_checkpoints"), stack)],
                )
        except Stopped as stop:
            return SIGNAL_STATUS + stop.args[0]
        log.info(progress.closing_line())
    return 0


def _input_step(config: Configuration, folder: RunFolder) -> int:
    """The input model's step if it is an output of this folder, as training may go on there; else −1."""
    model = config.values["start_checkpoint"]
    step = folder.step_of(Path(model)) if model else None
    if step is not None and config.command is MERGE:
        raise UserError(
            f"The input model is in {folder.path}, and would be replaced. Choose another folder with -m."
        )
    return -1 if step is None else step


def _located(config: Configuration) -> Configuration:
    """`config` with its run folder named and its paths absolute; under --resume, the stored run's."""
    values = config.values
    if values["resume"] and values["overwrite"]:
        raise UserError("--resume goes on with a run and --overwrite replaces it. Give only one of them.")
    if values["resume"] and not values["model_path"]:
        raise UserError("--resume needs the run's folder: name it with -m.")
    paths = {name: values.get(name) for name in ("source_path", "start_checkpoint", "cameras", "vgg_weights")}
    paths["model_path"] = values["model_path"] or f"output/{uuid.uuid4().hex[:10]}"
    found = {name: _absolute(path) for name, path in paths.items() if path}
    if values.get("tag_output"):
        found["model_path"] = tagged({**values, **found}, config.given)
    options = config.command.options
    found |= {name: absolute_name(value) for name, value in values.items() if options[name].names_code(value)}
    config = replace(config.with_values(**found), given=config.given | found.keys())
    folder, model = RunFolder(Path(found["model_path"])), found.get("start_checkpoint")
    if _resumes(config):
        return resumed_config(config, folder)
    if values["resume"] and not (values["source_path"] or model):
        raise UserError(f"There is no run to resume in {folder.path}. Name its folder with -m.")
    if model and not Path(model).exists():
        raise UserError(
            f"There is no model at {model}. Give a folder, PLY or checkpoint as --start_checkpoint."
        )
    if model and Path(model).is_dir():  # the very file, as the folder may gain newer models later
        return config.with_values(start_checkpoint=str(find_model_file(Path(model), -1)))
    return config


def _absolute(path: str) -> str:
    """A folder with its links resolved. A file keeps its own name, which may say what it is."""
    given = as_path(path)
    return str(given.parent.resolve() / given.name if given.is_file() else given.resolve())


def _resumes(config: Configuration) -> bool:
    return config.values["resume"] and stored_command(Path(config.values["model_path"])) is not None
