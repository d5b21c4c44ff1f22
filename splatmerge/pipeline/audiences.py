"""What --viewer means for a job: its default, its checks, and the audience of each file."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from splatmerge.options.pipeline import ANY_VIEWER
from splatmerge.options.settings import Settings
from splatmerge.pipeline.models import provenance_of
from splatmerge.rendering.audience import Audience
from splatmerge.rendering.viewers import REFERENCE, VIEWERS
from splatmerge.scene.gaussians import Gaussians
from splatmerge.scene.model_io import format_of, is_streamed
from splatmerge.scene.primitives import Primitive
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

PLY = "ply"  # the format of research, which goes on to other trainers


def default_viewer(given: Mapping[str, Any], primitive: Primitive) -> str:
    """Any, for a job that ships 3D Gaussians and is not told to keep to the reference's way of drawing."""
    ships = any(suffix != PLY for suffix in given.get("export", ()))
    plain = given.get("antialiasing") is False or given.get("rasterizer", "native") != "native"
    return ANY_VIEWER if ships and not plain and not primitive.flat else REFERENCE.name


def audience_of(settings: Settings, suffix: str | None = None, streamed: bool = False) -> Audience | None:
    """Of the job's file in a format; by default the first that it ships. None for the reference."""
    if (name := settings.pipeline.viewer) in (None, REFERENCE.name):
        return None
    suffix = suffix or next((one for one in settings.merge_run.export if one != PLY), PLY)
    version = settings.shipping.versions.get(f"{suffix}_version")
    return Audience(
        name, suffix, version, streamed, settings.pipeline.filter_variance, not settings.learns_from_renders
    )


def audience_for(model: Gaussians, name: str | None) -> Audience | None:
    """The viewer `name`, for a model in the format that it was loaded from or packed to."""
    if name is None or name == REFERENCE.name:
        return None
    if name != ANY_VIEWER and name not in VIEWERS:
        raise UserError(f"There is no viewer {name!r}. Choose from {', '.join(VIEWERS)}.")
    provenance, suffix = provenance_of(model), PLY
    if provenance.packed:
        suffix = provenance.packed[0]
    elif provenance.file:
        with suppress(UserError):  # a checkpoint would be exported first
            path = provenance.file.path
            suffix = "sog" if is_streamed(path) or provenance.file.parts else format_of(path)
    return Audience(name, suffix)


def shown_by(name: str | None, model: Gaussians, source: Gaussians) -> Gaussians:
    """`model` as the viewer `name` draws it, from a file like that of `source`."""
    if name == ANY_VIEWER:
        raise UserError(f"A picture is drawn by one viewer. Choose from {', '.join(VIEWERS)}.")
    audience = audience_for(source, name)
    return audience.shown(model) if audience else model


def check_viewer(settings: Settings, streamed: bool = False) -> None:
    """Refuse a viewer that the job cannot serve."""
    if audience_of(settings) is None:
        return
    if settings.pipeline.rasterizer != "native":
        raise UserError("Only the native --rasterizer can draw as a viewer does. Leave out one of the two.")
    if "export" not in settings.values:  # the job only draws
        return
    converts_last = settings.colours.method != "sh" or not (settings.merges or settings.trains_to_size)
    if converts_last and not settings.merge_run.export:
        raise UserError(
            "The reference's recipe and colour fields are fitted to a --viewer only as they are packed. "
            "Add --export sog."
        )
    for suffix in settings.merge_run.export or [PLY]:
        audience = audience_of(settings, suffix, streamed)
        if audience and not audience.viewers:
            viewer = VIEWERS[audience.name]
            kinds = ", ".join(
                f".{kind} {' and '.join(map(str, own))}".strip() for kind, own in viewer.opens.items()
            )
            wanted = "streamed levels" if streamed else f".{suffix} {audience.version or ''}".strip()
            raise UserError(f"{viewer.title} does not open {wanted}. It opens {kinds}.")


def warn_of_versions(settings: Settings) -> None:
    """Say which viewers are left out of `any` by the version of a format alone."""
    for suffix in settings.merge_run.export if settings.pipeline.viewer == ANY_VIEWER else ():
        version = settings.shipping.versions.get(f"{suffix}_version")
        if lost := [v.title for v in VIEWERS.values() if v.reads(suffix) and not v.reads(suffix, version)]:
            log.warning(f"{' and '.join(lost)} cannot open version {version} of .{suffix}.")
