"""Joins the data, the scripts and the styles into one HTML file."""

import base64
import gzip
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template
from typing import Any

from popcorn._dispatch.op import Op
from popcorn._explorer.definition import definition
from popcorn._explorer.measurements import measurements
from popcorn._records.record import Record
from popcorn.bench._coverage import standings

_APP, _VENDOR = Path(__file__).parent / "app", Path(__file__).parent / "vendor"
_LIBRARIES = ("d3.min.js", "plot.umd.min.js")


def page(ops: Iterable[tuple[Op[Any], Sequence[Record]]], modules: Sequence[str] = ()) -> str:
    """The page for these ops and their records. The commands that it suggests import `modules`."""
    entries, blocks = [], []
    for position, (op, records) in enumerate(ops):
        entries.append({**definition(op), "records": len(records), "standings": list(standings(records))})
        blocks.append(_data_block(f"op-{position}", measurements(op, records)))
    blocks.append(_data_block("index", {"ops": entries, "modules": modules}))

    # An import map lets the app's modules import each other by name, with no bundler and no server.
    sources = {path.stem: f"data:text/javascript;base64,{_base64(path.read_bytes())}" for path in _APP.glob("*.js")}
    scripts = [("importmap", json.dumps({"imports": sources}, sort_keys=True))]
    scripts += [("text/javascript", (_VENDOR / name).read_text("utf-8")) for name in _LIBRARIES]
    scripts += [("module", 'import "main";')]
    return Template((_APP / "page.html").read_text("utf-8")).substitute(
        hashes=" ".join(f"'sha256-{_base64(hashlib.sha256(text.encode()).digest())}'" for _, text in scripts),
        style=(_APP / "style.css").read_text("utf-8"),
        data="\n".join(blocks),
        scripts="\n".join(f'<script type="{kind}">{text}</script>' for kind, text in scripts),
        licences=(_VENDOR / "LICENSES.txt").read_text("utf-8"),
    )


def _data_block(name: str, content: object) -> str:
    """The browser skips a block until it is asked for. In base64, no text from a record can be taken for markup."""
    packed = gzip.compress(json.dumps(content, separators=(",", ":"), allow_nan=False).encode(), 6, mtime=0)
    return f'<script type="application/gzip" id="data-{name}">{_base64(packed)}</script>'


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
