"""The work of export.py."""

from pathlib import Path

from arguments.export import ExportOptions, ExportPaths
from scene.model_io.load import load_model
from scene.model_io.save import format_of, save_gaussians
from scene.model_io.transform import axes_matrix, transform_gaussians
from utils.errors import UserError
from utils.log import log


def convert(paths: ExportPaths, options: ExportOptions) -> None:
    """Read a model and write it again. The cheap checks come before the reading."""
    target = Path(paths.target)
    format_of(target)
    matrix = axes_matrix(options.axes)
    if target.exists() and not options.overwrite:
        raise UserError(f"{target} exists. Choose another name, or add --overwrite.")
    gaussians = load_model(Path(paths.source), options.iteration).gaussians
    if options.sh_degree is not None:
        gaussians = gaussians.with_sh_degree(options.sh_degree)
    gaussians = transform_gaussians(gaussians, matrix)
    save_gaussians(gaussians, target, clip=options.clip, spz_version=options.spz_version)
    log.info(f"Wrote {len(gaussians):,} Gaussians to {target} ({target.stat().st_size:,} bytes).")
