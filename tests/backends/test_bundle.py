"""What `tools/bundle.py` chooses to carry, and the script that unpacks it."""

import io
import os
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the libraries are for Linux")
TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools/bundle.py"))
HOST = {"torch", "triton", "einops", "huggingface-hub"}


def test_only_what_the_host_lacks_is_carried_and_for_its_cuda():
    found = TOOL["lacking"](["quack", "te"], HOST, "13")
    assert {"popcorn-core", "popcorn-quack", "nvidia-cutlass-dsl-libs-cu13", "transformer-engine-torch"} <= {*found}
    assert not {*HOST, "nvidia-cublas", "nvidia-cutlass-dsl-libs-cu12", "popcorn-flash"} & {*found}


def archive(name, data):
    buffer, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(data)
    with tarfile.open(fileobj=buffer, mode="w:xz") as tar:
        tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.fixture
def parts(tmp_path):
    data = archive("inner.pth", b"inner\n") + archive("inner/carried.py", b"print('arrived')\n")
    return TOOL["write_parts"](data, 100, tmp_path)


def install(folder):
    return subprocess.run(["sh", folder / "install.sh", folder / "the site"], capture_output=True, text=True)


def test_parts_fit_the_limit_and_install_with_their_pth_files(parts, tmp_path):
    assert max(part.stat().st_size for part in parts) <= 100
    assert install(tmp_path).returncode == 0
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "the site")}
    assert subprocess.check_output([sys.executable, "-m", "carried"], env=environment) == b"arrived\n"


@pytest.mark.parametrize("damage", [Path.unlink, lambda part: part.write_bytes(b"short")])
def test_a_missing_or_damaged_part_is_named_and_nothing_is_unpacked(damage, parts, tmp_path):
    damage(parts[1])
    done = install(tmp_path)
    assert done.returncode
    assert "part-2" in done.stdout
    assert not any(path.is_file() for path in (tmp_path / "the site").rglob("*"))
