"""The folder in which a command's blocks wait, and the processes that work on them."""

import json
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from splatmerge.blocks.blocked_scene import BlockedScene
from splatmerge.blocks.phases import IN_TURN, run_here
from splatmerge.blocks.store import FolderStore
from splatmerge.options.blocks import WorkerOptions
from splatmerge.options.parser import Configuration
from splatmerge.options.settings import Settings
from splatmerge.options.stored import IMPLIED
from splatmerge.options.sweep import SlurmOptions, SweepOptions
from splatmerge.options.train import MERGE
from splatmerge.pipeline.block_merge import OPEN_OPTIONS, blocked_scene_of
from splatmerge.pipeline.job import BlockHost
from splatmerge.pipeline.resolving import Values
from splatmerge.pipeline.scenes import Scene
from splatmerge.runs.folder import BLOCKS, LOCK, RunFolder
from splatmerge.runs.receipts import request_of
from splatmerge.scene.model_io import read_checkpoint, write_checkpoint
from splatmerge.utils.atomic import remove
from splatmerge.utils.errors import UserError
from splatmerge.utils.forecast import Phase
from splatmerge.utils.json_text import to_json
from splatmerge.utils.progress import progress_bar, watched_job, whole_job
from splatmerge.utils.signals import deferred_stop
from splatmerge.utils.version import VERSION
from splatmerge.workers.local import local_slots, run_locally
from splatmerge.workers.orders import LOG, Order
from splatmerge.workers.slurm import make_executor, run_on_slurm

SITE = "site.pth"  # what a worker needs besides the store
JOBS = "jobs"  # the folder of their orders, reports and logs
POLL_SECONDS = 2.0  # between counts of the finished blocks
# The defaults that a new release may change.
RECIPE = ("iterations", "merge_rounds", "merge_share", "lambda_dssim", "rms_share")


class _Share(Order):
    """Some of the blocks, for one worker."""

    @property
    def name(self) -> str:
        phase, *blocks = self.commands[BLOCKS][2:]
        return f"The {phase} of {len(blocks)} blocks"


class Workers(BlockHost):
    """Keeps a command's blocks in `folder`, and works on them here, in local processes or on Slurm.

    `inputs` are the job's `input_digests`.
    """

    def __init__(self, config: Configuration, folder: Path, resume: bool, inputs: dict[str, str]) -> None:
        options, device = config[WorkerOptions], config.values["device"]
        if options.gpus and device not in ("auto", "cuda"):
            raise UserError(f"--gpus and --device {device} each say where to run: give one, not both.")
        self.folder, self._remote, self._inputs = folder.absolute(), options.slurm, inputs
        self._device, self._resume, self._overwrite = device, resume, config.values["overwrite"]
        if options.slurm:
            self.kind, self.own_device = ("cpu", "cpu") if device == "cpu" else ("cuda", "auto")
            self._start = partial(
                run_on_slurm, executor=make_executor(self.folder, config[SlurmOptions], device)
            )
            self._count = config[SlurmOptions].max_jobs
            return
        slots = options.workers * (local_slots(SweepOptions(gpus=options.gpus)) if options.gpus else [{}])
        if options.gpus:
            self._device, self.own_device = "cuda", f"cuda:{options.gpus[0]}"
        self._start, self._count = partial(run_locally, slots=slots), len(slots)

    def kept_defaults(self) -> Values:
        earlier = FolderStore(self.folder).record("options") if self._begun else None
        if self._overwrite or earlier is None:
            return {}
        viewer = {"viewer": earlier.get("viewer", IMPLIED["viewer"])}
        if earlier["version"] == VERSION:
            return viewer
        return viewer | {name: earlier[name] for name in RECIPE if name in earlier}

    @property
    def _begun(self) -> bool:
        return (self.folder / "merge").exists()

    @contextmanager
    def store(self, request: Values, source: Path | None) -> Iterator[FolderStore]:
        """The folder, with an earlier try's blocks if the merge is to resume. Success removes it."""
        assert source is not None
        stat, store, resume = source.stat(), FolderStore(self.folder), self._resume
        key = request_of(request) | self._inputs
        with RunFolder(self.folder).locked():
            earlier = store.record("options")
            if earlier is None and any(
                path.name != LOCK for path in self.folder.iterdir() if not path.name.startswith(".")
            ):
                raise UserError(f"{self.folder} holds other files, and the blocks need it. Move them away.")
            then = earlier or key  # it lacks options that came later, and open ones that were not given
            if then.get("input") == [stat.st_size, stat.st_mtime_ns]:  # all that earlier releases recorded
                then = then | {"input": key["input"]}
            names = [name for name in then | key if name in OPEN_OPTIONS or (name in then and name in key)]
            changed = ", ".join(name for name in names if key.get(name) != then.get(name))
            if self._begun and (changed or not resume) and not self._overwrite:
                advice = (
                    f" that differs in {changed}. Repeat its command" if changed else ". Go on with --resume"
                )
                raise UserError(
                    f"{self.folder} holds an unfinished run{advice}, or start again with --overwrite."
                )
            if changed or (self._begun and not resume) or store.record("plan") is None:
                self._clear()
                store.note("options", key | {"version": VERSION})
            try:
                yield store
            except UserError:
                if not any((self.folder / name).exists() for name in ("merge", JOBS)):  # no work, and no log
                    self._remove()
                raise
            self._remove()

    def _remove(self) -> None:
        self._clear()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _clear(self) -> None:
        """The plan goes first, so that what a kill leaves is cut anew."""
        paths = (path for path in self.folder.iterdir() if path.name not in (LOCK, "options.json"))
        remove(*sorted(paths, key=lambda path: path.name != "plan.json"))

    def run(self, blocked: BlockedScene, phase: str) -> None:
        count = 1 if phase in IN_TURN else self._count
        if count == 1 and not self._remote:
            run_here(blocked, phase)
        else:
            self._share_out(blocked, phase, count)

    def _share_out(self, blocked: BlockedScene, phase: str, count: int) -> None:
        """Have `count` worker processes take the unfinished blocks through a phase."""
        kind = self.kind or blocked.device.type
        settings = {"values": to_json(dict(blocked.settings.values)), "given": list(blocked.settings.given)}
        state = settings | {"kind": kind, "streamed": blocked.streamed}
        write_checkpoint(self.folder / SITE, blocked.sample, 0, state)
        shares = {}
        for first in blocked.blocks[:count]:
            if due := blocked.unfinished(phase, blocked.blocks[first::count]):
                orders = {BLOCKS: [str(self.folder), self._device, phase, *map(str, due)]}
                job = _Share(self.folder / JOBS / f"{phase}_{first}_of_{count}", orders)
                job.write_orders()
                shares[job.folder] = job, due
        with deferred_stop() as stop, _counting(blocked, phase, [due for _, due in shares.values()]):
            self._start([job for job, _ in shares.values()], stop=stop)
        if stop.signal_number is not None:
            raise KeyboardInterrupt
        failed = [(job, left) for job, due in shares.values() if (left := blocked.unfinished(phase, due))]
        if failed:
            lines = [
                f"{blocked.name(left[0])}: {job.last_words()} ({job.folder / LOG})" for job, left in failed
            ]
            raise UserError(
                "\n".join([f"The {phase} did not finish. The same command tries again, from:", *lines])
            )


@contextmanager
def _polling(poll: Callable[[], object]) -> Iterator[None]:
    """Call `poll` on a thread: at the start of the block, every so often, and at its end."""
    over = threading.Event()

    def repeat() -> None:
        poll()
        while not over.wait(POLL_SECONDS):
            poll()
        poll()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _report_name(phase: str, blocks: Sequence[int]) -> str:
    """Of the record in which a worker says how far it has come with its `blocks`."""
    return f"{JOBS}/{phase}_from_{blocks[0]}"


@contextmanager
def _counting(blocked: BlockedScene, phase: str, shares: Sequence[Sequence[int]]) -> Iterator[None]:
    """A bar of the blocks that other processes finish. The job's estimate also heeds those under way."""
    due, total, job = blocked.unfinished(phase, blocked.blocks), len(blocked.blocks), watched_job()
    names = [_report_name(phase, blocks) for blocks in shares]
    for name in names:
        blocked.store.discard(f"{name}.json")  # an earlier try's

    def count() -> None:
        # Nothing is counted before a worker reports, or its start-up would pass for slow work.
        if job and (reports := [*filter(None, map(blocked.store.record, names))]):
            job.reach(sum(report["blocks"] for report in reports))
        if more := total - len(blocked.unfinished(phase, due)) - bar.n:
            bar.update(more)

    with progress_bar(phase, total, unit="block", initial=total - len(due)) as bar, _polling(count):
        yield


def work_on_blocks(arguments: Sequence[str]) -> int:
    """In a worker: carry out the orders of a `_Share`."""
    folder, device, phase, *blocks = arguments
    sample, _, state = read_checkpoint(Path(folder, SITE))
    values = {name: MERGE.options[name].convert(value) for name, value in json.loads(state["values"]).items()}
    settings = Settings.of(MERGE, values | {"device": device}, state["given"])
    data = Scene() if settings.scene.source_path else None
    blocked = blocked_scene_of(
        FolderStore(Path(folder)), sample, settings, data, state["kind"], state["streamed"]
    )
    own = [int(block) for block in blocks]

    def report() -> None:
        with suppress(UserError):  # a full disk is for the work itself to report
            blocked.store.note(_report_name(phase, own), {"blocks": job.reached})

    with whole_job() as job, _polling(report):
        job.expect([Phase(phase, 0, [blocked.plan.sizes[block] for block in blocked.unfinished(phase, own)])])
        job.begin(phase)
        run_here(blocked, phase, own)
    return 0
