"""Copies the Kernel Explorer's plotting libraries from npm, at the versions in its vendor/package.json."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

VENDOR = Path(__file__).resolve().parent.parent / "packages/popcorn-core/src/popcorn/_explorer/vendor"
BUNDLES = ("d3/dist/d3.min.js", "@observablehq/plot/dist/plot.umd.min.js")


def notices(modules: Path) -> str:
    """The licence of each package that is in the bundles, with each text given once."""
    users: dict[str, list[str]] = {}
    for folder in [*(modules / bundle.partition("/dist/")[0] for bundle in BUNDLES), *sorted(modules.glob("[!.@]*"))]:
        package = json.loads((folder / "package.json").read_text("utf-8"))
        text = next(folder.glob("LICENSE*")).read_text("utf-8").strip()
        users.setdefault(text, []).append(f"{package['name']} {package['version']}")
    return "\n\n\n".join(f"{', '.join(dict.fromkeys(names))}\n\n{text}" for text, names in users.items()) + "\n"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(VENDOR / "package.json", folder)
        subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)
        modules = Path(folder) / "node_modules"
        for bundle in BUNDLES:
            shutil.copy(modules / bundle, VENDOR)
        (VENDOR / "LICENSES.txt").write_text(notices(modules), "utf-8")


if __name__ == "__main__":
    main()
