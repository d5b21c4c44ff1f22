"""Following the input's rows through blocks. Each block has its own lineage, which are joined at the end."""

import io
from collections import Counter

import numpy as np
import torch

from splatmerge.blocks.blocked_scene import ROWS, BlockedScene
from splatmerge.scene.lineage import Lineage

FOLDER = "lineage"


def put_lineage(blocked: BlockedScene, kind: str, block: int, lineage: Lineage) -> None:
    """Store how a block of that `kind` descends from the block's input."""
    state, file = lineage.to("cpu").state_dict(), io.BytesIO()
    blocked.store.note(f"{FOLDER}/{kind}/{block}", state.pop("events"))
    np.savez(file, **{name: values.numpy() for name, values in state.items()})
    blocked.store.write(f"{FOLDER}/{kind}/{block}", file.getvalue())


def block_lineage(blocked: BlockedScene, kind: str, block: int) -> Lineage | None:
    """None if the block was merged by a release that kept none."""
    name = f"{FOLDER}/{kind}/{block}"
    if (data := blocked.store.read(name)) is None:
        return None
    with np.load(io.BytesIO(data)) as arrays:
        state = {key: torch.from_numpy(values) for key, values in arrays.items()}
    return Lineage.from_state(state | {"events": blocked.store.record(name)}, "cpu")


def scene_events(blocked: BlockedScene, kind: str) -> Counter[str] | None:
    """The `events` of `scene_lineage`, which need no memory for each row."""
    records = [blocked.store.record(f"{FOLDER}/{kind}/{block}") for block in blocked.blocks]
    return None if None in records else sum((Counter(record) for record in records), Counter())


def scene_lineage(blocked: BlockedScene, kind: str) -> Lineage | None:
    """Of the blocks of that `kind`, one after another, from the rows that were cut."""
    parts = []
    for block in blocked.blocks:
        rows, lineage = blocked.store.read(f"{ROWS}/{block}"), block_lineage(blocked, kind, block)
        if rows is None or lineage is None:
            return None
        parts.append((torch.from_numpy(np.frombuffer(rows, np.int32)), lineage))
    return Lineage.side_by_side(parts, sum(blocked.plan.sizes))
