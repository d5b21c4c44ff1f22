"""Surfels in every format, and the folders of 2DGS and NeST splatting."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from plyfile import PlyData

import splatmerge
from splatmerge.kernels.rasterizer.harmonics import sh_basis
from splatmerge.options.stored import Hints
from splatmerge.rendering import draw, render
from splatmerge.scene.baking import bake
from splatmerge.scene.gaussians import unpainted
from splatmerge.scene.model_io import load_model, read_checkpoint, save_gaussians, write_checkpoint
from splatmerge.scene.nest_field import NestConfig
from splatmerge.scene.primitives import GAUSSIAN, SURFEL
from splatmerge.utils.errors import UserError
from splatmerge.utils.geometry import quats_to_matrices
from tests.small_scene import ring_camera
from tests.surfel_files import NEST_YAML, checkpoint_tuple, small_surfels, write_2dgs_ply, write_nest

CAMERA = ring_camera(1, 7)
FEATURES = "point_cloud/iteration_30000/point_cloud_gaussian_features.pth"


def assert_same(found, model):
    assert found.primitive == model.primitive and found.tensors().keys() == model.tensors().keys()
    assert all(torch.equal(value, getattr(model, name)) for name, value in found.tensors().items())


def test_the_files_of_2dgs_load_exactly(tmp_path):
    model = small_surfels()
    torch.save((checkpoint_tuple(model), 7000), tmp_path / "chkpnt7000.pth")
    for path in (write_2dgs_ply(tmp_path / "point_cloud.ply", model), tmp_path / "chkpnt7000.pth"):
        assert_same(load_model(path).gaussians, model)


def test_our_files_keep_surfels_and_the_ply_has_two_scales(tmp_path):
    model = small_surfels()
    save_gaussians(model, tmp_path / "a.ply")
    theirs = PlyData.read(write_2dgs_ply(tmp_path / "b.ply", model))["vertex"].data
    ours = PlyData.read(tmp_path / "a.ply")["vertex"].data
    assert set(ours.dtype.names) == {*theirs.dtype.names, "nx", "ny", "nz"}
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs.dtype.names)
    assert not load_model(tmp_path / "a.ply").gaussians.metadata
    write_checkpoint(tmp_path / "a.pth", model, 1, {})
    assert_same(read_checkpoint(tmp_path / "a.pth")[0], model)
    tensors = splatmerge.to_tensors(model)
    assert tensors["log_scales"].shape[1] == 2
    assert_same(splatmerge.from_tensors(**tensors), model)


@pytest.mark.parametrize(
    "name", ["a.sog", "a.compressed.ply", "a/lod-meta.json", "a.spz", "a.glb", "a.splat"]
)
def test_a_format_has_surfels_or_says_that_it_gets_thin_gaussians(tmp_path, caplog, name):
    model = small_surfels().with_sh_degree(0)
    save_gaussians(model, tmp_path / name)
    found, thin = load_model(tmp_path / name).gaussians, name.endswith(("spz", "glb", "splat"))
    assert found.primitive == (GAUSSIAN if thin else SURFEL)
    assert ("thin Gaussians" in caplog.text) == thin
    assert (
        render(CAMERA, found.with_primitive(SURFEL)).image - render(CAMERA, model).image
    ).abs().mean() < 0.01
    if name == "a.sog":
        assert json.loads(zipfile.ZipFile(tmp_path / name).read("meta.json"))["model"] == "2dgs"


def test_a_gaussian_is_pressed_flat_along_its_thinnest_axis():
    model = replace(
        small_surfels(), log_scales=torch.randn(120, 3, generator=torch.manual_seed(0)), primitive=GAUSSIAN
    )
    flat, rows = model.with_primitive(SURFEL), torch.arange(120)
    before, after = (quats_to_matrices(m.quats) * m.log_scales.exp()[:, None] for m in (model, flat))
    before[rows, :, model.log_scales.argmin(1)] = 0
    torch.testing.assert_close(after @ after.mT, before @ before.mT, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "hybrid"), [("baseline", 3), ("add", 3), ("cat", 2), ("cat", 0), ("cat", 6)]
)
def test_a_nest_folder_opens_as_it_is(tmp_path, method, hybrid):
    model, state, features = write_nest(tmp_path / "run", method, hybrid_levels=hybrid)
    file = load_model(tmp_path / "run")
    field = file.gaussians.field
    assert_same(file.gaussians, replace(model, sh=model.sh[:, :0], features=features, field=field))
    assert (field.config.method, field.config.radius, field.active_levels) == (method, 1.5, 6)
    assert torch.equal(field.grid, state.get("hash_encoding.embeddings", torch.zeros(0)).flatten())
    assert file.size == sum(p.stat().st_size for p in tmp_path.rglob("*") if p.suffix in (".ply", ".pth"))
    assert render(CAMERA, file.gaussians).image.std() > 0.05


def test_features_are_blended_and_then_decoded_once_for_each_pixel(tmp_path):
    _, state, features = write_nest(tmp_path / "run", "cat", hybrid_levels=6)
    nest = load_model(tmp_path / "run").gaussians
    rasters = [
        draw(replace(unpainted(nest), colours=part), CAMERA, nest.settings()) for part in features.split(3, 1)
    ]
    alpha, (y, x) = (
        rasters[0].alpha.flatten()[:, None],
        np.mgrid[: CAMERA.height, : CAMERA.width].reshape(2, -1),
    )
    rays = np.stack(((x - CAMERA.cx) / CAMERA.fx, (y - CAMERA.cy) / CAMERA.fy, np.ones(len(x))), 1)
    rays = torch.nn.functional.normalize(torch.tensor(rays @ CAMERA.world_to_camera[:3, :3]).float())
    blended = torch.cat([raster.image for raster in rasters]).flatten(1).T
    first, second, last = (part.view(16, -1) for part in state["mlp_rgb.params"].split((768, 256, 256)))
    inputs = torch.cat((blended, sh_basis(rays, 16), torch.ones(len(rays), 8)), 1)
    colours = (((inputs @ first.T).relu() @ second.T).relu() @ last[:3].T).sigmoid()
    expected = colours * (alpha > 0) + (1 - alpha) * torch.tensor((0.1, 0.5, 1))
    assert 0 < (alpha == 0).sum() < len(alpha)
    torch.testing.assert_close(
        render(CAMERA, nest, (0.1, 0.5, 1)).image.flatten(1).T, expected, atol=1e-4, rtol=0
    )


def test_baking_makes_up_for_the_light_that_nest_adds_in_gaps(tmp_path):
    write_nest(tmp_path / "run", "baseline")
    nest = load_model(tmp_path / "run").gaussians
    nest.field.mlp.zero_()  # grey, however faint the surfels
    nest.opacity_logits.fill_(-0.5)
    raster = render(CAMERA, nest)
    dense = raster.alpha > 0.4
    assert (raster.image[:, dense] == 0.5).all() and raster.alpha[dense].mean() < 0.8
    assert render(CAMERA, bake(nest, [CAMERA])).image[:, dense].mean() == pytest.approx(0.5, abs=0.05)


def test_cat_spaces_its_own_levels_and_the_schedule_is_nests():
    config = NestConfig("cat", max_logres=9).starting_at(10_000)
    assert config.scales[0] == 294 and 511 <= round(config.scales[2]) <= 512
    assert replace(config, method="add").scales[::5] == pytest.approx((127, 511))
    gradual = replace(config, cat_coarse2fine=True)
    assert [gradual.active_levels(step) for step in (10_001, 13_999, 14_000, 22_999, 23_000)] == [
        2,
        2,
        3,
        5,
        6,
    ]
    assert config.active_levels(10_001) == 6 and config.mlp_size == 81_920


def test_what_the_tensors_do_not_fix_is_asked_for(tmp_path):
    folder, yaml = tmp_path / "run", tmp_path / "nest.yaml"
    write_nest(folder, "baseline", step=15_000, record=False)
    with pytest.raises(UserError, match="as --yaml"):
        load_model(folder)
    with pytest.raises(UserError, match="Give --method"):
        load_model(folder, hints=Hints(yaml))
    field = load_model(folder, hints=Hints(yaml, "baseline")).gaussians.field
    assert field.active_levels == 3
    (folder / "cfg_args").write_text("Namespace(model_path='outputs/baseline/360/garden/run')")
    least = "settings: {contract: false}\nencoding: "
    least += "{hashgrid: {min_logres: 2, max_logres: 5, range: [-1.5, 1.5]}}"
    (folder / "least.yaml").write_text(least)
    assert load_model(folder).gaussians.field.config == field.config


def test_sharpening_and_the_opacity_floor_follow_the_step(tmp_path):
    for step, share in ((22_000, 0), (24_000, 0.3), (30_000, 1)):
        model, *_ = write_nest(
            tmp_path / "run", "baseline", step, surfel={"tg_beta": 5.0, "tg_base_alpha": 0.2}
        )
        found = load_model(tmp_path / "run", step).gaussians
        assert found.settings().surfels.sharpening == pytest.approx(5 * share)
        torch.testing.assert_close(
            found.opacity_logits.sigmoid(), model.opacity_logits.sigmoid().lerp(torch.ones(1), 0.2 * share)
        )


def test_lost_features_are_named_and_a_checkpoint_has_them(tmp_path):
    model, _, features = write_nest(tmp_path / "run", "add")
    (tmp_path / "run" / FEATURES).unlink()
    with pytest.raises(UserError, match=r"method add that was saved without its features.*--fit_field"):
        load_model(tmp_path / "run")
    torch.save(((*checkpoint_tuple(model), features), 30_000), tmp_path / "run" / "chkpnt30000.pth")
    assert torch.equal(load_model(tmp_path / "run" / "chkpnt30000.pth").gaussians.features, features)


def test_stale_colours_are_never_passed_off_as_the_models(tmp_path):
    model, *_ = write_nest(tmp_path / "run", "baseline")
    write_2dgs_ply(tmp_path / "run/point_cloud/iteration_7000/point_cloud.ply", model)
    assert_same(load_model(tmp_path / "run", 7000).gaussians, model)
    (tmp_path / "run/ngp_30000.pth").unlink()
    with pytest.raises(UserError, match=r"ngp_30000\.pth with its field is missing"):
        load_model(tmp_path / "run")


def grid(**changes):
    return {"encoding": NEST_YAML["encoding"] | {"hashgrid": NEST_YAML["encoding"]["hashgrid"] | changes}}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (grid(dict_size=21), "dict_size 6, where .* says 21"),
        (grid(range=5), r"must be \[low, high\]"),
        (grid(min_logres=None), "does not give encoding.hashgrid.min_logres"),
        (grid(max_logres="fine"), "must be of type int"),
        ({"rgb": {"mlp": {"hidden_dim": 64}}}, "MLP has 1,280 parameters"),
        ({"settings": {"contract": True, "dir_out": True}}, "dir_out"),
        ({"method": "adaptive"}, "method 'adaptive'"),
        ({"method": "add"}, "tensors of method cat"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, sections, message):
    write_nest(tmp_path / "run", "cat", record=False, **sections)
    with pytest.raises(UserError, match=message):
        load_model(tmp_path / "run", hints=Hints(tmp_path / "nest.yaml"))
