"""What the properties of a PLY's vertices mean, under the names and in the units that tools give them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from splatmerge.scene.cameras import Origin
from splatmerge.scene.gaussians import SH_C0, Gaussians, Piece
from splatmerge.scene.model_io import activation, foreign
from splatmerge.scene.model_io.limits import FormatError
from splatmerge.scene.model_io.origin import FAR_FOR_DOUBLES, FAR_FOR_FLOATS, float32_if_exact, split_origin
from splatmerge.scene.model_io.ply_container import Element
from splatmerge.scene.model_io.tally import tally
from splatmerge.scene.primitives import GAUSSIAN, SURFEL, Primitive
from splatmerge.utils.arrays import logit, sigmoid
from splatmerge.utils.log import log

REST_COUNTS = (0, 9, 24, 45, 72)  # f_rest properties at SH degree 0 to 4
MAX_FLOAT_COLOUR = 4.0  # trained colours overshoot 1, but not this far on average: such floats run to 255

POSITION, SCALE = ["x", "y", "z"], ["scale_0", "scale_1", "scale_2"]
ROTATION, DC = ["rot_0", "rot_1", "rot_2", "rot_3"], ["f_dc_0", "f_dc_1", "f_dc_2"]
NORMAL = ["nx", "ny", "nz"]
_RGB = ["red", "green", "blue"]
_OPACITIES = ["opacity_linear", "opacity", "alpha"]  # the first that is there counts
_PREFIXES = re.compile(r"^(scalar_|scal_)+")  # CloudCompare's, and 3dgsconverter's
_ALIASES = {
    **{alias: name for name in _RGB for alias in (name[0], f"diffuse_{name}")},
    **{f"{word}_{i}": name for word in ("rotation", "quat") for i, name in enumerate(ROTATION)},
    **{w + a: n for w in ("rot_", "rotation_", "quat_", "q") for a, n in zip("wxyz", ROTATION, strict=True)},
    **{f"scale_{axis}": name for axis, name in zip("xyz", SCALE, strict=True)},
}
_REDUNDANT = {"nxx", *NORMAL, *_RGB, *_OPACITIES}  # empty normals, and previews of the colours and opacities


@dataclass(frozen=True)
class Layout:
    """Which vertex properties, by the file's own names, hold each parameter of the Gaussians."""

    groups: dict[str, list[str]]  # for means, scales, quats and opacity; and for sh and filter if present
    types: dict[str, str]  # the NumPy type code of every property
    linear_opacity: bool
    rgb: bool  # `sh` starts with colours in place of the constant term
    unread: list[str]
    normals: list[str]  # all three or none; most files have only zeros there
    primitive: Primitive = GAUSSIAN


class Units(NamedTuple):
    """How a file's values are scaled. The names do not always say, so it is inferred from the values."""

    white: float = 1  # the stored value of full brightness, if colours are stored as RGB
    opaque: float | None = None  # the stored value of full opacity; None for logits
    linear_scales: bool = False


def rest_names(sh_degree: int) -> list[str]:
    """The properties of the higher SH bands in file order: all of red, then green, then blue."""
    return [f"f_rest_{index}" for index in range(REST_COUNTS[sh_degree])]


def rest_names_by_coefficient(element: Element) -> list[str]:
    """The element's f_rest properties in the order of `sh[:, 1:].flatten(1)`."""
    count = sum(name.startswith("f_rest_") for name in element.properties)
    if count not in REST_COUNTS:
        raise FormatError(
            f"has {count} f_rest properties, where SH degrees 0 to 3 have 0, 9, 24 or 45. "
            "Export it again as a standard 3DGS PLY."
        )
    names = rest_names(REST_COUNTS.index(count))
    require(element, names)
    return [names[channel * (count // 3) + index] for index in range(count // 3) for channel in range(3)]


def require(element: Element, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in element.properties]:
        raise FormatError(
            f"lacks the {element.name} properties {', '.join(missing)}. "
            "Export it again as a standard 3DGS PLY."
        )


def standard_names(properties: Iterable[str]) -> dict[str, str]:
    """Map the reference's name for each property to the file's own. An exact name wins over an alias."""
    names: dict[str, str] = {}
    for own in properties:
        bare = _PREFIXES.sub("", own.lower())
        name = _ALIASES.get(bare, bare)
        if name not in names or own == name:
            names[name] = own
    return names


def find_layout(vertex: Element) -> Layout:
    """Work out the layout from a vertex element's properties. Other kinds of model are refused."""
    own = standard_names(vertex.properties)
    foreign.refuse_variants(own.keys())
    types = {name: vertex.properties[own[name]] for name in own}
    standard = Element(vertex.name, vertex.count, types)
    opacity = next((name for name in _OPACITIES if name in own), "opacity")
    # Isotropic models store one scale, and surfels two. What stands in for their third is never used.
    primitive = SURFEL if own.keys() & SCALE == set(SCALE[:2]) else GAUSSIAN
    scales = (SCALE[: primitive.axes] * 2)[:3] if own.keys() & SCALE[1:] else SCALE[:1] * 3
    groups = {"means": POSITION, "scales": scales, "quats": ROTATION, "opacity": [opacity]}
    require(standard, [name for group in groups.values() for name in dict.fromkeys(group)])
    rgb = "red" in own and not own.keys() & DC
    if own.keys() & {*DC, "red", "packed_color"}:
        require(standard, _RGB if rgb else DC)
        groups["sh"] = (_RGB if rgb else DC) + rest_names_by_coefficient(standard)
    if "filter_3d" in own:
        groups["filter"] = ["filter_3d"]
    used = {name for group in groups.values() for name in group}
    signed = [name for name in own if name in used - {*POSITION, *_RGB, opacity}]
    if coded := [own[n] for n in signed if types[n][0] == "u" or (types[n][0] == "i" and n not in ROTATION)]:
        raise FormatError(
            f"stores {foreign.listed(coded)} as integer codes, and does not say what they stand for. "
            "Export it again with floats."
        )
    normals = [own[name] for name in ("nx" if "nx" in own else "nxx", *NORMAL[1:]) if name in own]
    return Layout(
        {key: [own[name] for name in group] for key, group in groups.items()},
        vertex.properties,
        linear_opacity=opacity != "opacity" or types[opacity][0] == "u",
        rgb=rgb,
        unread=[own[name] for name in own if name not in used | _REDUNDANT],
        normals=normals if len(normals) == len(NORMAL) else [],
        primitive=primitive,
    )


def find_units(arrays: dict[str, np.ndarray], layout: Layout, count: int, source: str) -> Units:
    """Infer the units of a file of `count` rows from a sample [N,C] by group. Warnings call it `source`."""
    opacity = arrays["opacity"][:, 0]
    named = (_full_scale(layout, "opacity") or 1) if layout.linear_opacity else None
    if "sh" not in arrays:  # Compact-3DGS, which stores no colours, has rules of its own
        return Units(opaque=named)
    colours = arrays["sh"][:, :3]
    bright = np.nansum(colours) > MAX_FLOAT_COLOUR * (~np.isnan(colours)).sum()
    white = _full_scale(layout, "sh") or (255 if bright else 1)
    fractions, renamed = activation.all_fractions(opacity), not layout.groups["scales"][0].endswith("0")
    opaque = _full_scale(layout, "opacity") if named else None
    opaque = opaque or activation.full_opacity(opacity) or named
    sizes = activation.are_sizes(arrays["scales"], arrays["means"], count, renamed or bool(opaque))
    opaque = opaque or (1 if sizes and fractions else None)
    if found := ["scales"] * sizes + ["opacities"] * (opaque != named):
        log.warning(
            f"The {' and '.join(found)} in {source} look activated already, and are read as they are drawn."
        )
    if fractions and not opaque and opacity.any():
        log.warning(
            f"The opacities in {source} lie close together between 0 and 1. They are read as logits, as "
            "usual; if they are the opacities themselves, rename the property to opacity_linear."
        )
    return Units(white, opaque, sizes)


def to_gaussians(
    arrays: dict[str, np.ndarray], layout: Layout, source: str, units: Units, origin: Origin | None
) -> Piece:
    """The Gaussians of a file's values [N,C] by group, which are not copied. Chooses an `origin` if None."""
    scales, quats, opacity = arrays["scales"], arrays["quats"], arrays["opacity"][:, 0]
    sh = arrays["sh"] if "sh" in arrays else np.zeros((len(quats), 3), np.float32)
    sh = sh.reshape(len(sh), sh.shape[1] // 3, 3)
    if layout.rgb:
        sh[:, 0] = (sh[:, 0] / units.white - 0.5) / SH_C0
    if units.linear_scales:
        scales = np.log(scales)
    if units.opaque:
        opacity = opacity / units.opaque
        tally(("above 1", source), partial(_warn_of_opacities, source), int((opacity > 1).sum()))
        opacity = logit(opacity.clip(0, 1)).astype(np.float32)
    if "filter" in arrays:
        scales, opacity = _with_3d_filter(scales, opacity, arrays["filter"])
    positions = float32_if_exact(arrays["means"])
    doubles = positions.dtype == np.float64 and layout.types[layout.groups["means"][0]] != "f4"
    means, origin = split_origin(positions, scales, FAR_FOR_DOUBLES if doubles else FAR_FOR_FLOATS, origin)
    return Gaussians(means, scales, quats, opacity, sh, origin=origin, primitive=layout.primitive)


def _full_scale(layout: Layout, group: str) -> int | None:
    """The stored value that stands for 1, if the group holds integers; None if it holds floats."""
    code = layout.types[layout.groups[group][0]]
    return None if code[0] == "f" else 65535 if code == "u2" else 255


def _warn_of_opacities(source: str, above: int) -> None:
    if above:
        log.warning(
            f"{above:,} Gaussians in {source} have an opacity above 1, which was cut to 1. They will look "
            "thinner than in a viewer that widens them, so prefer the model from before its decimation."
        )


def _with_3d_filter(
    log_scales: np.ndarray, logits: np.ndarray, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fold in Mip-Splatting's 3D filter of deviation `widths` [N,1]: wider scales, and lower opacities."""
    log_scales, logits, widths = (values.astype(np.float64) for values in (log_scales, logits, widths))
    widened = np.logaddexp(2 * log_scales, np.log(widths**2)) / 2
    shrinking = np.exp(np.where(log_scales != widened, log_scales - widened, 0).sum(axis=1))
    return widened.astype(np.float32), logit(sigmoid(logits) * shrinking).astype(np.float32)
