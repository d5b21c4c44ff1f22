"""Errors that name the look-alikes of a 3D Gaussian model."""

from scene.model_io.limits import FormatError


def surfels() -> FormatError:
    return FormatError(
        "holds flat surfels (2DGS or NeST splatting), which need another rasteriser. "
        "Give a 3D Gaussian model; train.py makes one from the same photos."
    )


def colourless() -> FormatError:
    return FormatError(
        "holds Gaussians without colours, as Compact-3DGS saves them: its colours come from a separate "
        "neural field. Give a model with SH colours; train.py makes one from the same photos."
    )


def point_cloud() -> FormatError:
    return FormatError(
        "is a plain point cloud or mesh, with no scales, rotations or opacities. Give a trained model, "
        "such as point_cloud/iteration_30000/point_cloud.ply in a model folder; train.py makes one."
    )
