"""One web page that holds a SOG and a viewer, and needs nothing else."""

import base64
import gzip
import html
import json
from pathlib import Path
from string import Template

import numpy as np

from splatmerge.publishing.first_view import FirstView
from splatmerge.publishing.stock_viewer import StockViewer
from splatmerge.utils.errors import UserError

TEMPLATE = Path(__file__).with_name("page.html")
START_BYTES = 256  # more than the first view's numbers take
MAX_MODEL_BYTES = 300_000_000  # as base 64, a longer one comes near the longest text that browsers hold
VIEWER_AXES = np.array((-1, -1, 1))  # it stands a SOG up by half a turn about z


class Page:
    """A page but for its model."""

    def __init__(self, viewer: StockViewer, title: str) -> None:
        self._template = Template(TEMPLATE.read_text(encoding="utf-8"))
        self._parts = {
            "title": html.escape(title),
            "style": viewer.style,
            "licences": html.escape(viewer.licences, quote=False),
            "viewer": base64.b64encode(gzip.compress(viewer.script, mtime=0)).decode(),
        }
        self.own_bytes = len(self._filled("", "")) + START_BYTES

    def room(self, max_bytes: int) -> int:
        """The size of the largest SOG with which the page has at most `max_bytes`."""
        return min((max_bytes - self.own_bytes) // 4 * 3, MAX_MODEL_BYTES)

    def around(self, sog: bytes, view: FirstView) -> bytes:
        if len(sog) > MAX_MODEL_BYTES:
            raise UserError(
                f"A model of {len(sog):,} bytes is too large for a page. Give shrink --max_bytes."
            )
        ends = {name: (VIEWER_AXES * getattr(view, name)).tolist() for name in ("position", "target")}
        start = json.dumps(view._asdict() | ends, separators=(",", ":"), allow_nan=False)
        return self._filled(start, base64.b64encode(sog).decode())

    def _filled(self, start: str, model: str) -> bytes:
        return self._template.substitute(self._parts, start=start, model=model).encode(errors="replace")
