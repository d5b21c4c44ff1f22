"""LPIPS: its value, where its weights come from, and where it is reported."""

import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import Conv2d, MaxPool2d, ReLU, Sequential

import metrics
import render
import splatmerge
import train_merge
from splatmerge.blocks import phases
from splatmerge.cli import run
from splatmerge.evaluation import lpips, vgg_file
from splatmerge.evaluation.vgg import read_vgg
from splatmerge.options.vgg import VggOptions
from splatmerge.utils.errors import UserError
from splatmerge.utils.progress import whole_job
from tests.networks import WIDTH, narrow_weights, real_vgg, write_narrow_vgg
from tests.small_scene import call, read_json, small_model, write_model, write_scene

CPU, GPU = torch.device("cpu"), torch.device("cuda")
IMAGES = torch.rand(2, 3, 37, 50, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_narrow_vgg(tmp_path_factory.mktemp("vgg"))


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"), small_model())


@pytest.fixture
def model(tmp_path, scene):
    return write_model(tmp_path / "model", small_model(150), source_path=str(scene))


@pytest.fixture
def narrow(weights, monkeypatch):
    """LPIPS on a narrow network, which also stands in for the real one."""
    meter = lpips.Lpips(read_vgg(weights), 5 * [torch.ones(1, WIDTH, 1, 1)])
    monkeypatch.setattr(lpips, "load_lpips", lambda *_, **__: meter)
    return meter


def test_lpips_follows_the_reference_formula():
    layers, channels, path = [], 3, real_vgg()
    for width in (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512):
        layers += [Conv2d(channels, width, 3, padding=1), ReLU()] if width else [MaxPool2d(2)]
        channels = width or channels
    network, stored = Sequential(*layers), load_file(path)
    network.load_state_dict({name: stored[f"features.{name}"] for name in network.state_dict()})
    linear, expected = torch.load(lpips.CHANNEL_WEIGHTS, map_location=CPU), 0.0
    shift, scale = torch.tensor([[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]])[:, :, None, None]
    for tap, end in enumerate((4, 9, 16, 23, 30)):
        features = network[:end]((IMAGES - shift) / scale).detach()
        first, second = features / (features.norm(dim=1, keepdim=True) + 1e-10)
        expected += float(((first - second) ** 2 * linear[f"lin{tap}.model.1.weight"][0]).sum(0).mean())
    assert lpips.load_lpips(str(path))(*IMAGES) == pytest.approx(expected, rel=1e-4)


def test_a_mask_does_not_dilute_lpips(narrow):
    narrow.distance = lambda image, target: (image - target).abs().mean()
    image, mask = torch.full((3, 16, 16), 0.25), (torch.arange(16) < 4).expand(16, 16)
    assert narrow(image, 0 * image, mask) == 0.25


def test_every_kind_of_file_gives_the_same_network(weights, tmp_path):
    tensors = narrow_weights()
    torch.save(tensors | {"classifier.0.bias": torch.zeros(3)}, tmp_path / "whole.pth")
    save_file({name: value.half() for name, value in tensors.items()}, tmp_path / "half.safetensors")
    expected = list(read_vgg(weights).features(IMAGES[0]))
    for name, tolerance in (("whole.pth", 0), ("half.safetensors", 0.01)):
        found = list(read_vgg(tmp_path / name).features(IMAGES[0]))
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["vgg.pth", "vgg.safetensors"])
@pytest.mark.parametrize("fault", ["missing", "empty", "text", "cut short", "another network", "objects"])
def test_a_named_file_that_will_not_do_is_refused(tmp_path, name, fault):
    path, save = tmp_path / name, torch.save if name.endswith("pth") else save_file
    if fault in ("cut short", "another network"):
        save({key: value for key, value in narrow_weights().items() if ".17." not in key}, path)
    if fault == "objects":
        torch.save(Sequential(ReLU()), path)
    elif fault not in ("missing", "another network"):
        path.write_bytes(path.read_bytes()[:999] if path.exists() else b"Not found" * (fault == "text"))
    with pytest.raises(UserError, match=name):
        lpips.load_lpips(str(path))


def test_other_weights_give_no_lpips(weights, caplog):
    assert lpips.load_lpips(str(weights)) is None and "has others" in caplog.text


def test_torchvisions_own_download_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path = tmp_path / "hub" / vgg_file.TORCHVISION_FILE
    path.parent.mkdir(parents=True)
    path.touch()
    assert vgg_file.fetched_weights(None) == path


def test_a_download_is_made_once_and_silently_with_progress(weights, tmp_path, monkeypatch, capfd):
    data, requests, seen = weights.read_bytes(), [], []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for header in (("X-Repo-Commit", 40 * "a"), ("ETag", "tag"), ("Content-Length", str(len(data)))):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(data)

        def log_message(self, *_):
            requests.append(self.command)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with whole_job(seen.append):
            path = vgg_file.fetched_weights(None)
        count = len(requests)
        assert vgg_file.fetched_weights(None) == path and len(requests) == count
        server.shutdown()
    assert path.read_bytes() == data and seen[-2].done == seen[-2].total == len(data)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("asked", "device", "test_photos", "perceptual", "message"),
    [
        (None, CPU, True, False, "takes a CPU seconds"),
        (None, CPU, True, True, "could not be downloaded"),
        (None, GPU, False, False, "after one download"),
        (None, GPU, True, False, "could not be downloaded"),
        (True, CPU, False, False, "could not be downloaded"),
        (False, GPU, True, True, None),
    ],
)
def test_when_a_job_tries_for_lpips(asked, device, test_photos, perceptual, message, caplog):
    with caplog.at_level(logging.INFO, "splatmerge"):
        assert lpips.lpips_for(VggOptions(asked), device, test_photos, perceptual) is None
    assert [message in line for line in caplog.messages] == [True] * bool(message)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("no room"), MemoryError()])
def test_running_out_of_memory_in_lpips_keeps_the_other_scores(model, narrow, capsys, error):
    def distance(image, target):
        raise error

    assert call(render, "-m", model, "--skip_train") == call(metrics, "-m", model, "--skip_lpips") == 0
    expected, narrow.distance = read_json(model / "per_view.json"), distance
    (model / "per_view.json").unlink()
    assert call(metrics, "-m", model) == 0
    assert read_json(model / "per_view.json") == expected
    assert capsys.readouterr().err.count("If memory ran out") == 1


@pytest.mark.parametrize("blocks", [1, 2])
def test_every_way_in_gives_one_lpips(model, scene, narrow, tmp_path, capsys, monkeypatch, blocks):
    monkeypatch.setattr(phases, "CPU_THREADS", 1)
    out, flags = tmp_path / "out", ["--keep", 0.5, "--iterations", 2, "--eval", "--blocks", blocks]
    assert call(train_merge, "-s", scene, "--start_checkpoint", model, "-m", out, *flags, "--lpips") == 0
    before, after = (read_json(out / "summary.json")[side]["lpips"] for side in ("before", "after"))
    assert 0 < before < after
    assert f"{after:.4f}" in capsys.readouterr().out and f"{after:.4f}" in (out / "report.html").read_text()
    assert call(render, "-m", out, "--skip_train") == call(metrics, "-m", out) == 0
    assert read_json(out / "results.json")["ours_2"]["LPIPS"] == pytest.approx(after, rel=1e-3)
    data = splatmerge.load_scene(scene, eval=True)
    assert splatmerge.evaluate(splatmerge.load(model), data, lpips=True).lpips == pytest.approx(
        before, rel=1e-3
    )
    capsys.readouterr()
    assert run("compare", [str(model), str(out), "-s", str(scene), "--device", "cpu"]) == 0
    assert f"{after:.3f}" in capsys.readouterr().out


def test_without_photos_lpips_is_against_the_input(narrow):
    model, options = small_model(), {"teacher_views": 2, "teacher_size": 32, "iterations": 0, "lpips": True}
    result = splatmerge.merge(model, keep=0.3, **options)
    assert result.before.lpips < 0.1 * result.after.lpips
    assert splatmerge.evaluate(result.model, model, **options).lpips == pytest.approx(result.after.lpips)
