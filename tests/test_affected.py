"""The choice of tests by `--affected`, on a made-up checkout."""

import pytest

from support.affected import Graph

CORE = "packages/popcorn-core/src/popcorn"
TEXTS = {
    f"{CORE}/__init__.py": "import popcorn._core, popcorn.impls\n"
    "if TYPE_CHECKING:\n    from popcorn._models import patch\n",
    f"{CORE}/_core.py": "",
    f"{CORE}/_models/__init__.py": "from popcorn.kernels import scale",
    f"{CORE}/_cli/__init__.py": "pkgutil.iter_modules(__path__)",
    f"{CORE}/_cli/pull.py": "def pull():\n    from popcorn._hub import client",
    f"{CORE}/_hub/client.py": "",
    f"{CORE}/impls/__init__.py": 'add("popcorn.impls.scale_cu:scale"), add("popcorn.impls.shift_tl:shift")',
    f"{CORE}/impls/scale_cu.py": 'Kernel("scale.cu")\ndef scale(x): ...',
    f"{CORE}/impls/scale.cu": '#include "types.cuh"',
    f"{CORE}/impls/types.cuh": "",
    f"{CORE}/impls/shift_tl.py": "from popcorn.impls import _tiles\ndef shift(x): ...",
    f"{CORE}/impls/_tiles.py": "",
    "tools/release.py": "import wheels",
    "tools/wheels.py": "",
    "tests/conftest.py": "import popcorn",
    "tests/hub/conftest.py": "from popcorn._cli import main",
    "tests/hub/test_pull.py": "",
    "tests/test_models.py": "popcorn.patch(model)",
    "tests/test_ops.py": "for op in KERNELS: ...",
    "tests/test_docs.py": 'ROOT.glob("*.md")',
    "tests/test_release.py": 'run("tools/release.py")',
}
TESTS = {
    "pull": "tests/hub/test_pull.py::test",
    "models": "tests/test_models.py::test",
    "scale": "tests/test_ops.py::test[scale-fp32]",
    "shift": "tests/test_ops.py::test[shift-fp32]",
    "docs": "tests/test_docs.py::test",
    "release": "tests/test_release.py::test",
}


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (f"{CORE}/_core.py", TESTS),
        ("uv.lock", TESTS),
        (f"{CORE}/_hub/client.py", ["pull"]),
        (f"{CORE}/_models/__init__.py", ["models"]),
        (f"{CORE}/impls/_tiles.py", ["shift"]),
        (f"{CORE}/impls/types.cuh", ["models", "scale"]),
        (f"{CORE}/records/shift/records.parquet", ["shift"]),
        ("docs/loop.md", ["docs"]),
        ("tools/wheels.py", ["release"]),
        ("tests/test_ops.py", ["scale", "shift"]),
        (".gitignore", []),
    ],
)
def test_a_change_selects_the_tests_that_depend_on_it(changed, expected):
    found = Graph(TEXTS, {*TEXTS, changed}).affected({changed}, {"scale", "shift"})
    assert [name for name, test in TESTS.items() if found.keeps(test)] == list(expected)
