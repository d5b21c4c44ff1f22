"""Writing an MP4 file that browsers and slide programs play."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from types import ModuleType

import numpy as np

from splatmerge.utils.atomic import partial_beside, put_in_place
from splatmerge.utils.errors import UserError

FRAME_RATE = 30
ENCODING = {"crf": "18", "preset": "veryfast"}  # hardly to be told from the renders, and as quick as they are
BT709 = 1  # FFmpeg's number for its matrix, primaries and transfer; players guess if a file names none


def video_library() -> ModuleType:
    """PyAV. Call this before the slow work."""
    try:
        import av
    except ImportError as error:
        raise UserError("--video needs the av package: pip install av.") from error
    return av


def write_video(path: Path, frames: Iterable[np.ndarray], width: int, height: int) -> None:
    """Write uint8 `frames` [H,W,3] atomically, as H.264 with halved colours, which needs even sides."""
    av = video_library()
    with partial_beside(path) as partial:
        with av.open(str(partial.absolute()), "w", "mp4", options={"movflags": "faststart"}) as file:
            stream = file.add_stream("libx264", Fraction(FRAME_RATE), ENCODING)
            stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
            stream.colorspace = stream.color_primaries = stream.color_trc = BT709
            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                file.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
            file.mux(stream.encode())
        put_in_place(partial, path)
