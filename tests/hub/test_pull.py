import json
import zlib
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hub.evidence import choices, crossing, dataset, keep, pulled_records, record
from hub.server import REPO
from popcorn import _registry
from popcorn._hub import intake
from popcorn._records import parquet
from popcorn._records.record import Code
from popcorn.plugin import Backend

PULL = f"pull --repo {REPO}"
CROSSING = ["torch", "torch", "aten", "aten", "aten", "stock"]


@pytest.fixture
def files(hub, tmp_path):
    files = dataset(tmp_path / "dataset", crossing())
    hub.commit("main", files)
    return files


@pytest.fixture
def refused(cli, hub, files, tmp_path):
    """After one good pull: runs one that must fail and leave the cache as it was, and returns its message."""
    cli(PULL)

    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()}

    before = contents()

    def run(command=PULL):
        message = cli(command, expect=1)
        assert "are unchanged" in message
        assert contents() == before
        return message

    return run


def test_pulled_records_steer_dispatch_until_they_are_skipped_or_forgotten(cli, hub, files, monkeypatch):
    unmeasured = choices()
    assert unmeasured != CROSSING
    monkeypatch.setenv("POPCORN_REPORTS_REPO", REPO)
    assert cli("pull --json") == [{"source": REPO, "commits": [hub.refs["main"]], "ops": 1, "records": 9}]
    hub.received.clear()
    assert choices() == CROSSING
    monkeypatch.setenv("POPCORN_SKIP_REPORTS", "1")
    assert "POPCORN_SKIP_REPORTS" in cli("pull")
    assert choices() == ["stock"] * 6
    assert hub.received == []
    monkeypatch.delenv("POPCORN_SKIP_REPORTS")
    cli("pull --forget")
    assert choices() == unmeasured


def test_a_pulled_pass_does_not_erase_a_local_failure(cli, files):
    failure = record("aten", 128, status="fail")
    keep([replace(failure, date=failure.date.replace(year=2020))])
    cli(PULL)
    assert choices()[2::2] == ["torch", "aten"]


def test_a_pull_replaces_only_the_same_source_and_fetches_only_new_files(cli, hub, files, tmp_path):
    elsewhere, added = record("aten", 7, 1.0), record("aten", 8, 1.0)
    dataset(tmp_path / "folder", [elsewhere])
    cli(f"pull --repo {tmp_path / 'folder'}")
    cli(PULL)
    new = dataset(tmp_path / "new", [added])
    hub.commit("main", files | new)
    hub.received.clear()
    cli(PULL)
    assert [path.endswith(*new) for method, path, _ in hub.received if method == "GET" and "resolve" in path] == [True]
    hub.commit("main", new)
    cli(PULL)
    assert pulled_records() == {elsewhere, added}
    assert len(list((tmp_path / "cache").rglob("*.parquet"))) == 3  # the latest two of one source, and the other


def test_upgrading_a_package_moves_its_pin(cli, hub, tmp_path, monkeypatch):
    assert "set POPCORN_REPORTS_REPO" in cli("pull", expect=2)
    versions = [record("aten", rows, 1.0) for rows in (1, 2, 3)]
    pins = [f"{REPO}@{hub.commit('main', dataset(tmp_path / str(i), [r]))}" for i, r in enumerate(versions)]
    for pin, version in zip(pins[:2], versions, strict=False):
        monkeypatch.setitem(_registry.BACKENDS, "one", Backend("one", dataset=pin))
        cli("pull")
        assert pulled_records() == {version}
    monkeypatch.setitem(_registry.BACKENDS, "other", Backend("other", dataset=pins[0]))
    cli("pull")
    assert pulled_records() == set(versions[:2])
    cli("pull --revision main")
    assert pulled_records() == {versions[2]}
    monkeypatch.setitem(_registry.BACKENDS, "other", Backend("other", dataset="/etc"))
    assert "the backend other must pin" in cli("pull", expect=2)


@pytest.mark.parametrize("inside", ["", "v1", "v1/records"])
def test_a_folder_may_be_a_store_a_dataset_or_a_cache(cli, tmp_path, inside):
    shared = [record("aten", 2, 1.0), record("aten", 3, status="fail", depth="call")]
    obsolete = replace(shared[0].case, scalars=(("removed", 1),))
    dropped = [record("aten", 4, depth="call"), record("aten", 5, case=obsolete, code=Code("", "", "earlier"))]
    parquet.write_file(tmp_path / "shared" / inside / "rms_norm" / "a.parquet", shared + dropped)
    cli(f"pull --repo {tmp_path / 'shared'}")
    assert pulled_records() == set(shared)


def test_the_hubs_refusals_keep_the_old_records(refused, hub, monkeypatch):
    from huggingface_hub import constants

    assert "has no revision 'v9'" in refused(f"{PULL} --revision v9")
    assert "team/other does not exist" in refused("pull --repo team/other")
    hub.tokens["read"] = {"reader"}
    assert "(HTTP 403)" in refused()
    monkeypatch.delenv("HF_TOKEN")
    assert "set HF_TOKEN to a token with read access" in refused()
    hub.received.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refused()
    assert hub.received == []


def test_a_token_opens_a_private_dataset(cli, hub, files):
    hub.tokens["read"] = {"writer"}
    assert "Pulled 9 records" in cli(PULL)


def test_rate_limits_and_cut_connections_keep_the_old_records(refused, cli, hub, tmp_path):
    newer = record("aten", 7, 1.0)
    hub.commit("main", dataset(tmp_path / "newer", [newer]))
    for request in ("GET /api/datasets", "HEAD .*resolve", "GET .*resolve"):
        for fault, message in ((429, "limiting your requests"), ("cut", "check the connection")):
            hub.faults = {request: fault}
            assert message in refused()
    hub.faults = {}
    cli(PULL)
    assert pulled_records() == {newer}


def table_of(data):
    return pq.read_table(pa.BufferReader(data))


def bytes_of(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", **options)
    return sink.getvalue().to_pybytes()


def with_column(data, name, value):
    table = table_of(data)
    field = table.schema.field(name)
    return bytes_of(table.set_column(table.column_names.index(name), field, pa.array([value] * len(table), field.type)))


def test_one_unsound_file_refuses_the_whole_pull(refused, hub, files, tmp_path):
    [good] = files.values()
    sound = dataset(tmp_path / "sound", [record("torch", 2, 1.0, op="layer_norm")])
    newer = bytes_of(table_of(good).replace_schema_metadata({"popcorn.schema": "2"}))
    for name, data, message in [
        ("v1/rms_norm/a.parquet", good[:-100], "is damaged"),
        ("v1/rms_norm/a.parquet", bytes_of(pa.table({"op": ["rms_norm"]})), "its columns are not"),
        ("v1/rms_norm/a.parquet", newer, "upgrade it"),
        ("v1/rms_norm/a.parquet", with_column(good, "op", "../../escaped"), "records of other ops"),
        ("v1/rms_norm/a.parquet", with_column(good, "impl", "\x1b[2J"), "control characters"),
        ("v1/rms_norm/a.parquet", with_column(good, "dtypes", [("x", "load")]), "unknown dtype"),
        ("v1/rms_norm/a.parquet", with_column(good, "scalars", [("eps", "[" * 10**5)]), "is unsound"),
        ("v1/rms_norm/a.parquet", with_column(good, "scalars", [("eps", '"text"')]), "is not a case of"),
        ("v1/rms_norm/a.parquet", with_column(good, "depth", "trust me"), "the depth"),
        ("v1/../a.parquet", with_column(good, "op", ".."), "is not named"),
        ("v1/rms_norm/../../../a.parquet", good, "is not named"),
    ]:
        hub.commit("main", {**sound, name: data})
        assert message in refused()
    for only, message in [({"v2/rms_norm/a.parquet": newer}, "has format 2"), ({}, "holds no records")]:
        hub.commit("main", only)
        assert message in refused()
    assert "is not a folder" in refused(f"pull --repo {tmp_path / 'absent'}")


def test_limits_hold_before_a_download_and_for_what_a_file_expands_to(refused, hub, files, monkeypatch):
    [good] = files.values()
    for name, limit in [("MOST_FILES", 0), ("MOST_STORED_BYTES", len(good) - 1), ("MOST_EXPANDED_BYTES", 100)]:
        with monkeypatch.context() as patch:
            patch.setattr(intake, name, limit)
            hub.commit("main", {f"v1/rms_norm/{name}.parquet": good})
            hub.received.clear()
            assert "the limit is" in refused()
            assert any("resolve" in path for _, path, _ in hub.received) == ("EXPANDED" in name)
    monkeypatch.setattr(intake, "MOST_EXPANDED_BYTES_OF_AN_OP", 2**23)
    for rows, message in [(100, "rms_norm expands to"), (10**4, "expands too far")]:
        # The footer counts the text once, as the rows only point to it.
        column = pa.DictionaryArray.from_arrays([0] * rows, ["x" * 10**5])
        bomb = bytes_of(pa.table({"detail": column}), store_schema=False)
        assert len(bomb) < 2000
        hub.commit("main", {"v1/rms_norm/bomb.parquet": bomb})
        assert message in refused()


def test_a_forged_index_hides_no_failure(cli, hub, files):
    [(name, good)] = files.items()
    index = json.loads(pq.read_metadata(pa.BufferReader(good)).metadata[b"popcorn.index"])
    [[shelf]] = index["shelves"]["aten"].values()
    shelf[1:3] = shelf[1] + shelf[2], 0
    text, table = json.dumps(index).encode(), table_of(good)
    footer = {"popcorn.schema": "1", "popcorn.index": text, "popcorn.seal": f"{zlib.crc32(text)} {len(table)}"}
    hub.commit("main", {name: bytes_of(table.replace_schema_metadata(footer))})
    cli(PULL)
    assert choices() == CROSSING


@pytest.mark.parametrize(
    ("command", "message"),
    [("pull --repo records", "./name for a folder"), ("pull --repo . --revision main", "has no revisions")],
)
def test_a_mistaken_source_is_explained(cli, hub, command, message):
    assert message in cli(command, expect=2)
