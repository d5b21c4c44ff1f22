"""Small surfel models, and folders laid out as 2DGS and NeST splatting leave them."""

import json
from dataclasses import replace

import numpy as np
import torch
import yaml
from plyfile import PlyData, PlyElement

from splatmerge.scene.primitives import SURFEL
from tests.small_scene import small_model

LOG_ROWS = 6
NEST_YAML = {
    "settings": {"if_ingp": True, "contract": False, "depth_ratio": 0},
    "loss": {"lambda_normal": 0.0, "lambda_dist": 10},
    "ingp_stage": {"initialize": 10_000, "switch_iter": 10_000},
    "surfel": {"base_beta": 0, "base_opacity": 0, "tg_beta": 0.0, "tg_base_alpha": 0.0},
    "encoding": {
        "levels": 6,
        "hashgrid": {"min_logres": 2, "max_logres": 5, "dict_size": LOG_ROWS, "dim": 4, "range": [-1.5, 1.5]},
        "coarse2fine": {"enabled": True, "init_active_level": 2, "step": 3000},
        "warm_up": 1000,
    },
    "rgb": {"mlp": {"num_layers": 2, "hidden_dim": 16}, "encoding_view": {"degree": 4}},
}


def small_surfels(count=120, seed=0):
    model = small_model(count, seed)
    return replace(model, log_scales=model.log_scales + 0.7, primitive=SURFEL).flattened()


def write_2dgs_ply(path, model):
    """With two scales, and no comment."""
    rest = model.sh[:, 1:].transpose(1, 2).flatten(1)
    groups = {
        "f_dc_": model.sh[:, 0],
        "f_rest_": rest,
        "scale_": model.log_scales[:, :2],
        "rot_": model.quats,
    }
    columns = dict(zip("xyz", model.means.T, strict=True)) | {"opacity": model.opacity_logits}
    columns |= {f"{stem}{i}": column for stem, group in groups.items() for i, column in enumerate(group.T)}
    rows = np.rec.fromarrays([column.numpy() for column in columns.values()], names=list(columns))
    path.parent.mkdir(parents=True, exist_ok=True)
    PlyData([PlyElement.describe(rows, "vertex")]).write(path)
    return path


def checkpoint_tuple(model):
    """2DGS's twelve items."""
    shapes = (model.log_scales[:, :2], model.quats, model.opacity_logits[:, None])
    return (
        model.sh_degree,
        model.means,
        model.sh[:, :1],
        model.sh[:, 1:],
        *shapes,
        None,
        None,
        None,
        {},
        1.0,
    )


def write_nest(folder, method, /, step=30_000, hybrid_levels=3, record=True, scene=None, **sections):
    """Returns the surfels, the field's state and the features. nest.yaml goes beside the folder."""
    model, random = small_surfels(), torch.Generator().manual_seed(1)
    ply = write_2dgs_ply(folder / "point_cloud" / f"iteration_{step}" / "point_cloud.ply", model)
    stored = 6 - hybrid_levels * (method == "cat")
    state = {"encoder_dir.params": torch.zeros(0)}
    state["mlp_rgb.params"] = 0.3 * torch.randn(16 * (48 + 16 + 16), generator=random)
    if stored:
        state["hash_encoding.embeddings"] = torch.randn(stored << LOG_ROWS, 4, generator=random)
        state["hash_encoding.offsets"] = torch.arange(stored + 1, dtype=torch.int32) << LOG_ROWS
    torch.save({"model_state_dict": state}, folder / f"ngp_{step}.pth")
    width, features = {"baseline": 0, "add": 24, "cat": 4 * hybrid_levels}[method], None
    if width:
        features = torch.randn(len(model), width, generator=random)
        content = {"gaussian_features": features, "shape": features.shape}
        torch.save(content, ply.with_name("point_cloud_gaussian_features.pth"))
    (folder / "cfg_args").write_text(f"Namespace(sh_degree=1, source_path={str(scene or '')!r}, eval=True)")
    folder.with_name("nest.yaml").write_text(yaml.safe_dump(NEST_YAML | sections))
    if record:
        flags = {"method": method, "hybrid_levels": hybrid_levels, "cat_coarse2fine": False}
        content = flags | {"yaml_config_content": NEST_YAML | sections}
        (folder / "checkpoint_config.json").write_text(json.dumps(content))
    return model, state, features
