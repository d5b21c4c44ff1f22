"""Settling where a job's files will stand, before its long work."""

from collections.abc import Sequence

from splatmerge.options.settings import Settings
from splatmerge.pipeline.job import Job
from splatmerge.publishing.capture import recorded_cameras
from splatmerge.scene.cameras import Camera
from splatmerge.scene.model_io import Pieces, encode
from splatmerge.scene.model_io.save import check_place
from splatmerge.scene.model_io.wide import Subject
from splatmerge.scene.placement import Placement
from splatmerge.scene.views import Split
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import muted


def checked_placement(job: Job, model: Pieces, photos: Split | None, settings: Settings) -> Placement:
    """The job's placement. Refuses one at which its formats could not hold the `model`."""

    def capture() -> Sequence[Camera]:
        if photos:
            return photos.relative_to(model.like.origin).train.cameras
        return recorded_cameras(model.like.in_torch(), settings.photo_free.cameras, None)

    placement = job.output.place(job.placing, model, capture)
    if placement and settings.colours.method != "sh":
        raise UserError("A colour field cannot be moved. Add method='sh', which bakes it.")
    placement.warn_of_losses(model.like)
    for suffix in settings.merge_run.export if model.like.field is None else ():
        check_place(placed := placement.of_pieces(model), suffix)
        if job.placing.scale != 1:
            sample = Subject.of(placed).sample if job.output.streamed else placed.sample()  # a sky goes apart
            with muted():
                encode(sample.with_sh_degree(0), suffix, **settings.shipping.versions)
    return placement
