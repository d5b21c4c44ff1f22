"""Errors that name the look-alikes of a 3D Gaussian model."""

from splatmerge.scene.model_io.limits import FormatError


def surfels() -> FormatError:
    return FormatError(
        "holds flat surfels (2DGS or NeST splatting), which need another rasteriser. "
        "Give a 3D Gaussian model; train.py makes one from the same photos."
    )


def packed_compact() -> FormatError:
    return FormatError(
        "holds a Compact-3DGS model packed with --store_npz, whose pickled codebooks are not read. "
        "Give the point_cloud.ply and point_cloud.pth that it saves without that flag."
    )


def point_cloud() -> FormatError:
    return FormatError(
        "is a plain point cloud or mesh, with no scales, rotations or opacities. Give a trained model, "
        "such as point_cloud/iteration_30000/point_cloud.ply in a model folder; train.py makes one."
    )
