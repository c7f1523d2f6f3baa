"""Builds the wheel and the sdist of every package, after moving them all to a new version if one is given."""

import argparse
import re
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
MOST_CORE_BYTES = 5_000_000


def projects(root: Path) -> list[Path]:
    return [root / "pyproject.toml", *sorted(root.glob("packages/*/pyproject.toml"))]


def version_of(root: Path) -> str:
    return tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]


def set_version(root: Path, version: Version) -> None:
    for path in projects(root):
        text = re.sub(r'(?m)^version = ".*"', f'version = "{version}"', path.read_text(), count=1)
        path.write_text(re.sub(r'"popcorn-core==[^"]*"', f'"popcorn-core=={version}"', text))


def out_of_step(root: Path) -> Iterator[str]:
    version = version_of(root)
    for path in projects(root)[1:]:
        project = tomllib.loads(path.read_text())["project"]
        if project["version"] != version:
            yield f"{project['name']} is at {project['version']}, not {version}"
        if project["name"] != "popcorn-core" and f"popcorn-core=={version}" not in project["dependencies"]:
            yield f"{project['name']} does not pin popcorn-core=={version}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", nargs="?", type=Version, help="such as 0.2.0")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", metavar="DIR")
    options = parser.parse_args()
    if options.version:
        if options.version < Version(version_of(ROOT)):
            parser.error(f"{options.version} is older than the current {version_of(ROOT)}")
        set_version(ROOT, options.version)
        subprocess.run(["uv", "lock", "--quiet"], cwd=ROOT, check=True)
    if faults := list(out_of_step(ROOT)):
        raise SystemExit(f"{'; '.join(faults)}; name a version to move them all to it")
    version, out = version_of(ROOT), options.out.resolve()
    for project in projects(ROOT)[1:]:
        # With neither --wheel nor --sdist the wheel is built from the sdist, which shows that to be complete.
        subprocess.run(["uv", "build", "--quiet", project.parent, "--out-dir", out], cwd=ROOT, check=True)
    for path in sorted([*out.glob(f"*-{version}-*.whl"), *out.glob(f"*-{version}.tar.gz")]):
        print(f"{path.stat().st_size / 1e6:5.2f} MB  {path}")
    if (out / f"popcorn_core-{version}-py3-none-any.whl").stat().st_size >= MOST_CORE_BYTES:
        raise SystemExit("the core's wheel must stay under 5 MB; move records to a dataset (see docs/sharing.md)")


if __name__ == "__main__":
    main()
