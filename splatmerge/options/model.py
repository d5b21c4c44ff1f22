"""Where the scene and the model are, and how the photos are read."""

from dataclasses import dataclass

from splatmerge.options.option import option
from splatmerge.utils.errors import UserError

SKEW_TOLERANCE = 1e-4  # room for a matrix that was printed with six digits


def _is_similarity(numbers: tuple[float, ...]) -> bool:
    import numpy as np  # here, so that --help does not wait for it

    if len(numbers) != 12:
        return False
    linear = np.reshape(numbers, (3, 4))[:, :3]
    scale = np.cbrt(np.linalg.det(linear))
    return scale > 0 and np.allclose(linear @ linear.T / scale**2, np.eye(3), atol=SKEW_TOLERANCE)


@dataclass(frozen=True)
class ModelOptions:
    """Scene and model."""

    source_path: str = option(
        "", "the scene: a COLMAP, nerfstudio, Blender or RealityCapture folder", short="-s", metavar="DIR"
    )
    model_path: str = option(
        "", "the run folder; training makes one under output/ if none is given", short="-m", metavar="DIR"
    )
    images: str = option(
        "images", "the scene's folder of photos, such as images_4", short="-i", metavar="NAME"
    )
    resolution: int = option(
        -1,
        "1, 2, 4 or 8 divides the photos' size; another number is a width; -1 limits the width to 1600",
        short="-r",
        minimum=-1,
    )
    eval: bool = option(False, "hold out test views: those that the scene lists, or else every 8th photo")
    ignore_split_files: bool = option(
        False, "pass over lists of test views such as test.txt, as the reference code does"
    )
    masks: str = option(
        "exclude",
        "a mask's black pixels, or (inverted) its white ones, are left out of the loss and scores; or they "
        "count as background, or (none) are used as usual",
        choices=("exclude", "inverted", "background", "none"),
    )
    ignore_unlisted_masks: bool = option(
        False, "use only masks that a JSON scene lists, or that have their photo's name in COLMAP's masks/"
    )
    white_background: bool = option(False, "render over white instead of black", short="-w")
    ignore_principal_point: bool = option(
        False, "put each camera's principal point in the middle of its image, as the reference code does"
    )
    scene_transform: tuple[float, ...] = option(
        (),
        "the rows of a 3×4 similarity from the scene's coordinates to the model's; gsplat's is found unasked",
        metavar="X",
    )
    sh_degree: int = option(
        3,
        "degree of the spherical harmonics; a loaded model keeps its own unless this is given",
        minimum=0,
        maximum=3,
    )
    data_device: str = option(
        "cuda",
        "where the photos are kept: cuda (with the model), or cpu to save GPU memory",
        metavar="DEVICE",
    )
    depths: str = option(
        "", "the scene's folder of depth maps, which then guide training", short="-d", metavar="NAME"
    )
    depth_unit: float = option(
        0.0,
        "the maps of --depths hold depths, and a stored 1 is this long in the scene; 0 goes by the scene",
        minimum=0,
    )
    train_test_exp: bool = option(
        False,
        "give each photo a learned exposure; test views train on their left half and are scored on the right",
    )

    def __post_init__(self) -> None:
        if self.resolution == 0:
            raise UserError("--resolution must be -1, a divisor (1, 2, 4 or 8) or a width in pixels, not 0.")
        if self.data_device.partition(":")[0] not in ("cuda", "cpu"):
            raise UserError(f"--data_device must be cuda or cpu, not {self.data_device!r}.")
        if self.scene_transform and not _is_similarity(self.scene_transform):
            raise UserError(
                "--scene_transform must be 12 numbers: by rows, a 3×4 matrix that turns, scales evenly and "
                "shifts, and does not mirror."
            )

    @property
    def background(self) -> tuple[float, float, float]:
        return (1.0, 1.0, 1.0) if self.white_background else (0.0, 0.0, 0.0)
