"""The wheel, the launcher in it, and the set-up script."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from splatmerge.utils.version import VERSION

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PACKAGES = sorted(path.parent.name for path in ROOT.glob("*/__init__.py") if path.parent.name != "tests")


def build(folder, version):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(folder), versions=[version])
    return zipfile.ZipFile(wheel)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    with build(tmp_path_factory.mktemp("dist"), "standard") as archive:
        yield archive


@pytest.fixture
def site(wheel, tmp_path):
    """The wheel unpacked, as pip would install it."""
    wheel.extractall(tmp_path / "site")
    return tmp_path / "site"


def python(site, *arguments, cwd=None):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd or site.parent, env=environment, capture_output=True, text=True)


def test_the_wheel_adds_one_name_and_one_command(wheel):
    information = f"splatmerge-{VERSION}.dist-info"
    assert {name.split("/")[0] for name in wheel.namelist()} == {"splatmerge", information}
    assert b"splatmerge = splatmerge.__main__:main" in wheel.read(f"{information}/entry_points.txt")


def test_the_wheel_holds_every_script_package_and_kernel(wheel):
    folders = [ROOT / name for name in PACKAGES if name != "scripts"]
    files = [path for path in ROOT.glob("*.py") if path.name != "splatmerge.py"]
    files += [path for folder in folders for path in folder.rglob("*")]
    wanted = {
        f"splatmerge/{path.relative_to(ROOT).as_posix()}"
        for path in files
        if path.suffix in (".py", ".cu", ".cuh", ".yaml", ".html")
    }
    assert any(name.endswith(".cu") for name in wanted)
    assert wanted - set(wheel.namelist()) == set()
    assert [name for name in wheel.namelist() if "/tests/" in name or "__pycache__" in name] == []


def test_an_editable_install_exposes_only_the_launcher(tmp_path):
    with build(tmp_path, "editable") as archive:
        (link,) = [name for name in archive.namelist() if ".dist-info/" not in name]
        folder = Path(archive.read(link).decode().strip())
    assert [path.name for path in folder.iterdir() if path.is_dir()] == ["splatmerge"]
    result = python(folder, "-c", "import splatmerge.utils.log as m; print(m.__file__)", cwd=tmp_path)
    assert Path(result.stdout.strip()) == ROOT / "utils" / "log.py"


def test_importing_leaves_the_path_alone(site):
    code = "import sys; old = sys.path[:]; import splatmerge.__main__; print(sys.path == old)"
    assert python(site, "-c", code).stdout.split() == ["True"]


IN_A_FORK = """
import sys
for name in sys.argv[1:]:
    __import__(name)
import scene, utils.general_utils, splatmerge, torch

count = 20
model = splatmerge.from_tensors(
    *(torch.rand(count, *shape) for shape in ((3,), (3,), (4,), (), (1, 3)))
)
splatmerge.save(model, "scan.ply")
result = splatmerge.merge(splatmerge.load("scan.ply"), keep=0.5, iterations=0, teacher_size=16, device="cpu")
print(len(result.model), scene.OWNER, utils.general_utils.OWNER, splatmerge.UserError.__module__)
"""


@pytest.fixture
def fork(tmp_path):
    """Another 3DGS fork, with a folder of each name that we have."""
    for name in [*(f"{name}/__init__.py" for name in PACKAGES if name != "utils"), "utils/general_utils.py"]:
        (tmp_path / "fork" / name).parent.mkdir(parents=True)
        (tmp_path / "fork" / name).write_text("OWNER = 'fork'")
    return tmp_path / "fork"


@pytest.mark.parametrize(
    ("install", "first"), [("wheel", "scene"), ("editable", "splatmerge.library.public")]
)
def test_the_library_works_inside_another_fork(site, fork, install, first):
    if install == "wheel":  # compiling the CPU's kernels again would take most of a minute
        for cache in ROOT.glob("submodules/*/__pycache__"):
            for source in cache.parent.glob("*.py"):
                shutil.copystat(source, site / "splatmerge" / source.relative_to(ROOT))
            shutil.copytree(
                cache, site / "splatmerge" / cache.relative_to(ROOT), ignore=shutil.ignore_patterns("*.pyc")
            )
    result = python(site if install == "wheel" else ROOT / "src", "-c", IN_A_FORK, first, cwd=fork)
    assert result.stdout.split() == ["10", "fork", "fork", "splatmerge.utils.errors"], result.stderr


def test_a_command_is_ours_inside_another_fork(site, fork):
    assert "--keep" in python(site, "-m", "splatmerge", "merge", "--help", cwd=fork).stdout


def test_a_file_is_one_module_under_every_name():
    code = (
        "import scene.gaussians, splatmerge, training.evaluation, splatmerge.evaluation.quality as new;"
        "print(scene.gaussians.Gaussians is splatmerge.Gaussians, training.evaluation is new,"
        " callable(splatmerge.evaluate))"
    )
    assert python(ROOT / "src", "-c", code, cwd=ROOT).stdout.split() == ["True"] * 3


def test_the_citation_names_this_version_and_licence():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert (citation["version"], citation["license"]) == (VERSION, PROJECT["project"]["license"])


def test_every_package_is_under_the_import_rule_and_has_its_link():
    layers = " | ".join(PROJECT["tool"]["importlinter"]["contracts"][0]["layers"]).split(" | ")
    folders = set(PACKAGES) - {"scripts"}
    assert set(layers) - {"(library)"} == folders
    assert folders <= {path.name for path in (ROOT / "src" / "splatmerge").iterdir()}


@pytest.fixture
def setup(tmp_path):
    """Runs scripts/setup.sh in a bare checkout, with a Python that only notes its arguments in `calls`."""
    if not shutil.which("bash"):
        pytest.skip("needs bash")
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/setup.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    fake = tmp_path / "python"
    fake.write_text(
        '#!/bin/sh\necho "$*" >>calls\ncase "$*" in\n'
        '  "-m venv .venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;\n'
        '  --version) echo "Python 3.9.1" ;;\n'
        "  $FAILS) exit 1 ;;\n"
        '  *"pip show"*) exit 1 ;;\n'
        "esac\n"
    )
    fake.chmod(0o755)

    def run(*extras, fails="nothing"):
        (tmp_path / "calls").write_text("")
        environment = {"PATH": os.environ["PATH"], "PYTHON": str(fake), "FAILS": fails}
        command = ["bash", tmp_path / "scripts" / "setup.sh", *extras]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        calls = (tmp_path / "calls").read_text().splitlines()
        return result, [call.split()[-1] for call in calls if "pip install" in call]

    return run


def test_set_up_installs_again_only_after_a_failure_or_a_change(setup, tmp_path):
    assert setup(fails="*--editable*")[0].returncode == 2
    assert setup()[1][-1] == "."
    assert setup()[1] == []
    with (tmp_path / "pyproject.toml").open("a") as file:
        file.write("# changed\n")
    assert setup()[1][-1] == "."


def test_set_up_offers_every_extra_and_the_same_torch_as_conda(setup):
    extras = list(PROJECT["project"]["optional-dependencies"])
    torch = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"][-1]["pip"][0]
    assert setup(*extras)[1] == [torch, f".[{','.join(extras)}]"]
    result, installed = setup("lips")
    assert (result.returncode, installed) == (2, [])
    assert "no extra named 'lips'" in result.stderr


def test_set_up_explains_an_old_python(setup, tmp_path):
    result, _ = setup(fails="*version_info*")
    assert result.returncode == 2
    assert "3.11 or newer" in result.stderr and "Python 3.9.1" in result.stderr
    assert not (tmp_path / ".venv").exists()
