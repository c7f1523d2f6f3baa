import importlib.util
import shutil
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).parents[1]
spec = importlib.util.spec_from_file_location("release", ROOT / "tools" / "release.py")
spec.loader.exec_module(release := importlib.util.module_from_spec(spec))


def test_a_new_version_reaches_every_package_and_nothing_else(tmp_path):
    for path in release.projects(ROOT):
        (copy := tmp_path / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    assert list(release.out_of_step(tmp_path)) == []
    release.set_version(tmp_path, Version("99.1rc2"))
    assert (release.version_of(tmp_path), list(release.out_of_step(tmp_path))) == ("99.1rc2", [])
    shutil.copy(ROOT / "packages/popcorn-fla/pyproject.toml", tmp_path / "packages/popcorn-fla")
    assert list(release.out_of_step(tmp_path)) == [
        f"popcorn-fla is at {release.version_of(ROOT)}, not 99.1rc2",
        "popcorn-fla does not pin popcorn-core==99.1rc2",
    ]
    release.set_version(tmp_path, Version(release.version_of(ROOT)))
    assert [p.read_text() for p in release.projects(tmp_path)] == [p.read_text() for p in release.projects(ROOT)]
