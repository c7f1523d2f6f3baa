"""Joins the data, the scripts and the styles into one HTML file."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from string import Template

from popcorn._explorer.packing import Packed, encode
from popcorn._registry import BACKENDS
from popcorn.impls import popcorn_backends

_APP, _VENDOR = Path(__file__).parent / "app", Path(__file__).parent / "vendor"
_LIBRARIES = ("d3.min.js", "plot.umd.min.js")


def page(ops: Sequence[Packed], modules: Sequence[str] = ()) -> str:
    """The page for these ops. The commands that it suggests import `modules`."""
    data = {f"op-{position}": op.measurements for position, op in enumerate(ops)}
    index = {"ops": [op.entry for op in ops], "modules": modules, "backends": sorted(BACKENDS)}
    data["index"] = encode(index | {"only_core": has_only_core()})
    # An import map lets the app's modules import each other by name, with no bundler and no server.
    sources = {path.stem: f"data:text/javascript;base64,{_base64(path.read_bytes())}" for path in _APP.glob("*.js")}
    scripts = [("importmap", json.dumps({"imports": sources}, sort_keys=True))]
    scripts += [("text/javascript", (_VENDOR / name).read_text("utf-8")) for name in _LIBRARIES]
    scripts += [("module", 'import "main";')]
    return Template((_APP / "page.html").read_text("utf-8")).substitute(
        hashes=" ".join(f"'sha256-{_base64(hashlib.sha256(text.encode()).digest())}'" for _, text in scripts),
        style=(_APP / "style.css").read_text("utf-8"),
        data="\n".join(
            f'<script type="application/gzip" id="data-{key}">{text}</script>' for key, text in data.items()
        ),
        scripts="\n".join(f'<script type="{kind}">{text}</script>' for kind, text in scripts),
        licences=(_VENDOR / "LICENSES.txt").read_text("utf-8"),
    )


def has_only_core() -> bool:
    """Whether no backend package is installed, so that the page lacks every other library's records."""
    return set(BACKENDS) <= {backend.name for backend in popcorn_backends()}


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
