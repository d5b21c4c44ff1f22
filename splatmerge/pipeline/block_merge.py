"""The stages of a merge in blocks: cutting the scene, checking it, and each phase of work on the blocks."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from splatmerge.blocks import blocked_scene, cutting
from splatmerge.blocks.blocked_scene import INPUT, BlockedScene, Plan, scatter
from splatmerge.blocks.figures import agreements, on_photos
from splatmerge.blocks.lineages import scene_lineage
from splatmerge.blocks.placing import place_views
from splatmerge.blocks.planning import STREAMED_LEVELS, shares_of
from splatmerge.blocks.sights import SCENE, scene_cameras
from splatmerge.blocks.store import Store
from splatmerge.blocks.views import on_own_pixels, overview, photos_of
from splatmerge.evaluation.input_check import SETTINGS, TRIAL_VIEWS
from splatmerge.evaluation.lpips import Lpips
from splatmerge.evaluation.quality import Quality
from splatmerge.evaluation.renders import Renders
from splatmerge.merging.schedule import final_counts
from splatmerge.options.recipes import BYTES_EACH, Source, schedule
from splatmerge.options.settings import Settings
from splatmerge.options.shipping import TidyOptions
from splatmerge.options.train import MERGE
from splatmerge.photo_free.teacher import known_cameras
from splatmerge.photo_free.viewpoints import layout_of
from splatmerge.pipeline.audiences import audience_of, check_viewer, warn_of_versions
from splatmerge.pipeline.checking import checked_settings
from splatmerge.pipeline.job import BlockHost, Job
from splatmerge.pipeline.models import Input, Model
from splatmerge.pipeline.placing import checked_placement
from splatmerge.pipeline.preparing import warn_of_seen_test_views
from splatmerge.pipeline.resolving import fitted_to, resolve, setup_of
from splatmerge.pipeline.scenes import Scene
from splatmerge.pipeline.screen_filter import as_fitted, as_trained, log_filter, with_filter
from splatmerge.pipeline.shipping import Shipped, converted, ship
from splatmerge.pipeline.workload import expect_blocks
from splatmerge.scene.cameras import Views
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.lineage import Lineage
from splatmerge.scene.model_io import decode, encode, to_dataset_frame
from splatmerge.scene.model_io.pieces import Pieces
from splatmerge.scene.tidy import tidied_pieces, tidied_with_lineage
from splatmerge.scene.views import Split
from splatmerge.utils.command import warnings_only
from splatmerge.utils.device import choose_device
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log
from splatmerge.utils.progress import begin_phase
from splatmerge.utils.stopwatch import Stopwatch

CUT_SAMPLE = 500_000  # rows that place the cuts: some hundreds for each block of the largest scenes
KEPT_SAMPLE = 32_768  # enough to tell a scene's shape
# Each block works these out for itself, or the photos settle them, unless the user gives them.
OPEN_OPTIONS = ("position_lr_init", "position_lr_final", "position_lr_by_size", "pack_iterations", *SETTINGS)


def blocked_scene_of(
    store: Store, sample: Gaussians, settings: Settings, data: Scene | None, kind: str, streamed: bool
) -> BlockedScene:
    """Open the scene that has been cut into `store`, for work on a `kind` of device: cuda or cpu."""
    device, sample = (
        choose_device(settings.pipeline.device),
        as_fitted(with_filter(sample, settings), settings),
    )
    record = store.record("plan")
    assert record is not None
    plan = Plan(cutting.Cut(**record["cut"]), record["sizes"], record["centres"])
    photos = data.split(settings, device) if data else None
    photos = photos and photos.relative_to(sample.origin).with_options(settings.scene)
    known = photos.train.cameras if photos else known_cameras(settings.photo_free, sample, layout_of(sample))
    patch = schedule(kind, Source.PATCH, settings.chosen)
    setup = replace(setup_of(settings), audience=audience_of(settings, streamed=streamed))
    return BlockedScene(store, plan, sample, settings, patch, setup, device, photos, known, streamed)


class BlockMerge:
    """One merge in blocks. Call `prepare`, `merge`, `read_back` for each level, and then `score`."""

    blocked: BlockedScene
    _tidying: Lineage | None = None

    def __init__(self, job: Job, source: Input, host: BlockHost) -> None:
        given, pieces = dict(job.given), source.pieces
        self.provenance, self.data, self.host = source.provenance, job.scene, host
        self.streamed = job.output.streamed is not None
        if self.streamed and not given.keys() & {"keep", "target_points", "max_bytes"}:
            given["keep"] = STREAMED_LEVELS
        if job.tidy != TidyOptions():
            if job.output.keeps_destinations:
                model, self._tidying = tidied_with_lineage(pieces.joined(), job.tidy)
            else:  # what is cut away need never be held
                model = tidied_pieces(pieces, job.tidy).joined()
            pieces = Pieces.of(model)
            log.info("The figures are of the input as tidied.")
        if (file := source.provenance.file) and given.get("source_path"):
            pieces = pieces.map(
                lambda p: to_dataset_frame(replace(file, gaussians=p), Path(given["source_path"])).gaussians
            )
        given["device"] = host.own_device or given.get("device", "auto")
        device = choose_device(given["device"])
        self.pieces, self.kind, self.stopwatch = pieces, host.kind or device.type, Stopwatch(device, {})
        self._shapes = pieces.sample(CUT_SAMPLE).in_torch()
        self.sample = Pieces.of(self._shapes).sample(KEPT_SAMPLE).in_torch()
        learns_from = Source.PHOTOS if self.data else Source.PATCH
        settings = resolve(MERGE, given, Model.of(self.sample, self.provenance), learns_from, self.kind)
        count = final_counts(settings.merge, pieces.rows)[0]  # these refuse now what they would hours later
        photos = self.data.split(settings, device) if self.data else None
        self.placement = checked_placement(job, Pieces.of(self._shapes), photos, settings)
        for suffix in () if self.streamed else settings.merge_run.export:
            with warnings_only():
                encode(self.placement.of(self.sample.with_sh_degree(0)), suffix, **settings.shipping.versions)
        if photos:
            count = round((settings.shipping.max_bytes or 0) / BYTES_EACH) or count
            settings = fitted_to(settings, photos.train.cameras, count, self.kind)
        self.settings = settings.with_defaults(host.kept_defaults())
        check_viewer(self.settings, self.streamed)
        warn_of_versions(self.settings)
        self.unsettled = set(OPEN_OPTIONS) - settings.given
        if not settings.chosen.get("scene_transform"):  # an empty one, as in a config.yaml, settles nothing
            self.unsettled.add("scene_transform")

    @property
    def packs_whole(self) -> bool:
        """Whether the joined blocks are trained through a format's rounding, and so held all at once."""
        return not self.streamed and bool(self.settings.given & {"max_bytes", "pack_iterations"})

    @property
    def levels(self) -> range:
        return range(len(self.blocked.counts(0)))

    def prepare(self, store: Store) -> None:
        """Cut the scene, and check it against its photos. Nothing that `store` holds is done again."""
        begin_phase("cut")
        with self.stopwatch.phase("cutting"):
            if store.record("plan") is None:
                self._cut(store)
        store.note("placement", {"matrix": self.placement.matrix.tolist()})
        self._open(store)
        if self.blocked.photos:
            if not self.blocked.fits_in_memory:
                self._phase("draft")
            begin_phase("check")
            with self.stopwatch.phase("input check"):
                self._check_input()
        else:
            log_filter(self.sample, self.provenance, self.settings)
        if self.blocked.places_views and store.record(SCENE) is None:
            for block in self.blocked.blocks:  # an earlier release surveyed from other views, in other units
                store.discard(f"survey/{block}.json")
            begin_phase("place")
            with self.stopwatch.phase("placing"):
                place_views(self.blocked, self.pieces, self._shapes)
        self.blocked.note_filter(INPUT, as_trained(self.sample, self.provenance, self.settings))

    def merge(self) -> None:
        count = len(self.blocked.blocks)
        log.info(f"Merging {sum(self.blocked.plan.sizes):,} Gaussians in {count} block{'s' * (count > 1)}.")
        expect_blocks(self.blocked, self.packs_whole)
        if self.blocked.unfinished("shares", [0]):
            self._phase("survey")
        begin_phase("plan")
        with self.stopwatch.phase("planning"), warnings_only():
            if self.blocked.unfinished("shares", [0]):
                self.blocked.store.note("shares/0", shares_of(self.blocked))
        count = sum(own[0] for own in self.blocked.shares["counts"])
        if self.packs_whole and count > cutting.WHOLE_ROWS:
            raise UserError(
                f"One file of {count:,} Gaussians is too large to pack. Write lod-meta.json, "
                "which is packed block by block, or give only --keep."
            )
        self._phase("merge")
        if self.blocked.learns_from_photos(0):
            self._phase("heal")
        if self.streamed:
            self._phase("pack")

    def _phase(self, name: str) -> None:
        begin_phase(name)
        with self.stopwatch.phase(name):
            self.host.run(self.blocked, name)

    def _open(self, store: Store) -> None:
        self.blocked = blocked_scene_of(
            store, self.sample, self.settings, self.data, self.kind, self.streamed
        )

    def _cut(self, store: Store) -> None:
        on_renders = bool(self.settings.optimization.iterations) and (self.streamed or not self.data)
        most = cutting.PHOTO_ROWS if self.data else cutting.INSTANT_ROWS
        most = cutting.PATCH_ROWS if on_renders or self.streamed else most
        cut = cutting.cut(self._shapes, self.pieces.rows, self.settings.blocks.blocks, most)
        plan = scatter(self.pieces, cut, store, halos=on_renders)
        store.note("plan", plan._asdict() | {"cut": vars(cut)})

    def _check_input(self) -> None:
        assert self.data is not None
        strict = not self.settings.merge_run.allow_mismatch
        self.settings = checked_settings(self._trial, self.data, self.settings, self.provenance, strict)
        self._open(self.blocked.store)
        warn_of_seen_test_views(self.provenance.saw_test_views, self.settings)

    def _trial(self, settings: Settings) -> tuple[Gaussians, Views]:
        """The model and its photos; if it is too large to draw, only those of the block that most see."""
        assert self.data is not None
        blocked = self.blocked
        views = self.data.split(settings, blocked.device).relative_to(self.sample.origin).train
        photo_counts = sum(camera.in_view(np.array(blocked.plan.centres)) for camera in views.cameras)
        block = int(np.argmax(photo_counts))
        own, (scene, rows) = blocked.load(INPUT, block), blocked.in_place(INPUT, block)
        if blocked.fits_in_memory:
            return scene, views
        masked = on_own_pixels(photos_of(views, own, TRIAL_VIEWS), scene, rows)
        return scene, masked if masked.cameras else views

    def level(self, level: int) -> Pieces:
        """The merged blocks, one after another."""
        blocked, cpu = self.blocked, torch.device("cpu")
        loads = [
            partial(blocked.store.get, f"{blocked.finished(level)}/{b}", blocked.result_like, cpu)
            for b in blocked.blocks
        ]
        return Pieces.chain([(blocked.counts(b)[level], load) for b, load in enumerate(loads)], loads[0]())

    def lineage(self, level: int) -> Lineage | None:
        """Of the rows that `level` gives, from the input's."""
        own = scene_lineage(self.blocked, self.blocked.finished(level))
        return self._tidying.then(own) if self._tidying and own else own

    def split(self, model: Gaussians) -> Split:
        """The photos, or else renders of `model` from a few views of each block."""
        blocked = self.blocked
        train = test = Renders(model, overview(blocked), blocked.device)
        if blocked.places_views:
            test = Renders(model, scene_cameras(blocked.store, "test"), blocked.device)
        return blocked.photos or Split(train, test, "blocks", model.origin)

    def packed(self, level: int, suffix: str) -> Shipped:
        """A level as one file that is held in memory."""
        begin_phase("pack")
        with self.stopwatch.phase("packing"):
            model = self.level(level).joined().to(self.blocked.device)
            if not self.packs_whole:
                return converted(model, suffix, self.settings, self.placement)
            source = Source.PHOTOS if self.data else Source.RENDERS
            steps = schedule(model.device.type, source, self.settings.chosen)["pack_iterations"]
            settings = self.settings.changed(pack_iterations=steps)
            return ship(model, suffix, self.split(model), settings, self.placement)

    def read_back(self, level: int, shipped: Pieces, in_order: bool) -> None:
        """Cut a level's file into blocks to score. Unless rows are `in_order`, each takes its nearest's."""
        from scipy.spatial import KDTree

        bounds = np.cumsum([0, *(self.blocked.counts(block)[level] for block in self.blocked.blocks)])
        if in_order:
            parts = (shipped.take(slice(start, end)).in_torch() for start, end in pairwise(bounds.tolist()))
        else:
            model = shipped.joined().rebased(self.sample.origin)
            nearest = KDTree(self.level(level).joined().means.numpy()).query(model.means.numpy())[1]
            owners = torch.from_numpy(bounds.searchsorted(nearest, "right") - 1)
            parts = (model.select(owners == block) for block in self.blocked.blocks)
        antialiased = shipped.like.antialiased or self.blocked.result_like.antialiased  # a .splat has no mark
        marked = replace(shipped.like.in_torch(), antialiased=antialiased)
        self.blocked.note_filter(f"shipped{level}", marked)
        for block, part in enumerate(parts):
            self.blocked.store.put(f"shipped{level}/{block}", part.rebased(self.sample.origin))

    def chunks(self, block: int) -> list[bytes]:
        """A block's streamed levels, each packed. They are also stored decoded, as by `read_back`."""
        store, levels = self.blocked.store, range(len(self.blocked.counts(block)))
        chunks = [bytes(store.read(f"packed{level}/{block}") or b"") for level in levels]
        for level in self.levels:
            decoded = decode(chunks[: level + 1][-1], self.blocked.suffix)
            store.put(f"shipped{level}/{block}", self.placement.undone(decoded, self.sample.origin))
        return chunks

    def score(self, lpips: Lpips | None) -> tuple[list[Quality], Views]:
        """The whole input's quality and each level's, once all are read back; and the scored views."""
        self._phase("score")
        blocked, kinds = self.blocked, [f"shipped{level}" for level in self.levels]
        begin_phase("score")
        with self.stopwatch.phase("score"):
            if blocked.photos:
                return on_photos(blocked, kinds, lpips), blocked.photos.scored
            sample = self.pieces.sample(blocked_scene.HELD_ROWS).in_torch().to(blocked.device)
            return agreements(blocked, kinds, sample, lpips)
