"""The manual's links lead somewhere, its Python runs and its commands parse."""

import ast
import contextlib
import re
import shlex
from collections import namedtuple
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn._cli import _parser
from popcorn._registry import BACKENDS, usable_here
from popcorn.plugin import Rule
from support.models import fetch_or_skip

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/*.md")])
Output = namedtuple("Output", "loss")
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert len(PAGES) > 20
    assert broken == []


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def what_examples_take_as_given(page):
    def randn(*shape):
        return torch.randn(shape, device=DEVICE, dtype=DTYPE)

    class Model(popcorn.nn.RMSNorm):
        def forward(self, x):
            return Output(super().forward(x).sum()) if page.stem == "plans" else super().forward(x)

    q, k, v = torch.nn.functional.normalize(randn(3, 1, 64, 2, 128), dim=-1)
    gates = {"g": -randn(1, 64, 2).float().abs(), "beta": randn(1, 64, 2).sigmoid()}
    x, model = randn(8, 256), Model(256).to(DEVICE, DTYPE)
    tensors = {"x": x, "batch": x, "weight": randn(256), "bias": randn(256), "q": q, "k": k, "v": v, **gates}
    export = {"example": (x,), "shapes": ({0: torch.export.Dim.DYNAMIC},)}
    names = {"torch": torch, "popcorn": popcorn, "Rule": Rule, "rms_norm": popcorn.kernels.rms_norm}
    return {**tensors, **export, **names, "model": model, "train": lambda model: model(x).loss.backward()}


def needs_an_absent_backend(statement):
    named = re.findall(r"(?:backend=|\[)'(\w+)[:']", ast.unparse(statement))
    packaged = {"liger", "fla", "qla", "quack", "cudnn", "transformer_engine", "unsloth", "flash"}
    return any(name not in BACKENDS or usable_here(BACKENDS[name]) for name in packaged.intersection(named))


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A line that forces a backend which cannot run here has to be refused."""
    monkeypatch.chdir(tmp_path)
    source = "\n".join(blocks(page, "python"))
    if "from_pretrained" in source:
        fetch_or_skip(re.search(r'from_pretrained\("(.*?)"', source)[1])
    (script := tmp_path / "example.py").write_text(source)  # fingerprints read it
    scope = {"__name__": "__main__", **what_examples_take_as_given(page)}
    for statement in ast.parse(source).body:
        code = compile(ast.Module([statement], []), script, "exec")
        with pytest.raises(popcorn.DispatchError) if needs_an_absent_backend(statement) else contextlib.nullcontext():
            exec(code, scope)


def test_commands_parse():
    scripts = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"^(?:uv run )?popcorn ([^&\n]*)", scripts, re.MULTILINE)
    assert len(commands) > 20
    assert all(_parser().parse_args(shlex.split(command, comments=True)).run for command in commands)


def test_the_plan_in_the_docs_opens(tmp_path):
    (path := tmp_path / "plan.json").write_text(*blocks(ROOT / "docs" / "plans.md", "json"))
    assert "rms_norm" in repr(popcorn.Plan.load(path))


def test_every_variable_is_documented():
    source = "".join(path.read_text() for path in ROOT.glob("packages/*/src/**/*.py"))
    read = set(re.findall(r'"(POPCORN_[A-Z_]+)"', source)) - {"POPCORN_LOOP_CANDIDATE"}  # the loop's own, for workers
    assert read == set(re.findall(r"^\| `(POPCORN_\w+)`", (ROOT / "docs" / "commands.md").read_text(), re.MULTILINE))
