"""Reading the model back from a page that splatmerge wrote."""

import base64
import binascii
import io
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from splatmerge.scene.model_io import sog_reader
from splatmerge.scene.model_io.limits import damaged
from splatmerge.scene.model_io.model import LoadedModel

START = b"<!doctype html>\n<!-- splatmerge page -->"
MODEL_TAG = b'<script type="text/plain" id="model">'  # it holds a SOG, in base 64


def open_file(file: BinaryIO, path: Path) -> LoadedModel:
    text, end, _ = file.read().partition(MODEL_TAG)[2].partition(b"<")
    try:
        data = base64.b64decode(text, validate=True)
    except binascii.Error as error:
        raise damaged("its model is not in base 64") from error
    if not (end and data.startswith(b"PK")):
        raise damaged("its model is missing or cut short")
    return replace(sog_reader.open_file(io.BytesIO(data), path), format_name="Page")
