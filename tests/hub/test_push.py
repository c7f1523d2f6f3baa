import getpass
import socket
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import popcorn
from hub.evidence import choices, crossing, keep, pulled_records, record
from hub.server import REPO
from popcorn import _registry
from popcorn._hub.privacy import Scrubber
from popcorn._records import store
from popcorn.impls._records import RECORDS
from popcorn.plugin import Backend
from support.toy import make_op

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # the client's own call of httpx

PUSH = f"push --repo {REPO}"


def test_a_store_pushed_and_pulled_into_an_empty_cache_gives_the_same_choices(cli, hub, tmp_path, monkeypatch):
    keep(records := crossing())
    chosen, main = choices(), hub.refs["main"]
    assert cli(f"{PUSH} --json")["sent_to"] == f"{hub.url}/datasets/{REPO}/discussions/1"
    assert hub.refs["main"] == main
    hub.merge(1)
    assert "Nothing new to send" in cli(PUSH)
    cli(f"pull --repo {REPO}")
    keep([added := record("aten", 3, 1.0)])
    assert cli(f"{PUSH} --json")["left_out"] == {"already there": len(records)}
    hub.merge(2)

    monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / "empty"))
    assert choices() != chosen
    cli(f"pull --repo {REPO}")
    assert pulled_records() == {*records, added}
    assert choices() == chosen


def test_real_records_survive_the_trip_through_a_folder(cli, tmp_path):
    report = cli(f"push rms_norm rope --store {RECORDS} --repo {tmp_path / 'usb'} --json")
    cli(f"pull --repo {tmp_path / 'usb'}")
    shipped = {replace(r, detail="") for op in ("rms_norm", "rope") for r in store.read(RECORDS, op)}
    arrived = {replace(r, detail="") for r in pulled_records()}
    assert set(report["left_out"]) <= {"stale", "inconclusive"}
    assert arrived <= shipped
    assert len(arrived) == len(shipped) - sum(report["left_out"].values()) > 100


def test_only_current_probed_records_of_public_code_go(cli, tmp_path, monkeypatch):
    make_op()
    op = popcorn.KERNELS["rms_norm"]
    for name in ("mine", "chunked"):
        op.register(name)(lambda x, weight: x)
    plugin = Backend("in_house", records=tmp_path / "its_records")
    plugin.add("rms_norm", lambda x, weight: x)
    monkeypatch.setitem(_registry.BACKENDS, plugin.name, plugin)
    _registry.IMPLEMENTATIONS["rms_norm"][plugin.name] = plugin._implementations[0]
    fit, private = record("aten", 1, 1.0), [record("mine", 1), record("torch", 1, op="scaled_tanh")]
    keep([fit, *private, record("in_house", 1), record("chunked", 1), record("aten", 2, depth="call")])
    keep([record("aten", 3, status="oom"), record("aten", 4, code=replace(fit.code, fingerprint="edited"))])
    keep([record("aten", 5, 1.0), record("aten", 5, status="fail", depth="slice")])
    keep([replace(private[1], case=replace(private[1].case, scalars=(("table", "/srv/secret.bin"),)))])

    for include, expected in [("", {fit}), ("--include mine --include scaled_tanh", {fit, *private})]:
        report = cli(f"push --repo {tmp_path / 'shared'} {include} --json")
        cli(f"pull --repo {tmp_path / 'shared'}")
        assert pulled_records() == expected
    assert report["left_out"]["private or uninstalled backend; --include in_house sends it"] == 1


def test_nothing_that_reaches_the_hub_names_a_host_a_user_or_a_path(cli, hub, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "walrus.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "quokka")
    detail = "OSError: quokka on WALRUS cannot open '/home/narwhal/My Models/secret.bin' for narwhal, said dgx-a17"
    keep([record("aten", 1, status="error", detail=detail)])
    shown = cli("push --dry-run") + cli(f"{PUSH} --dry-run")
    assert hub.received == []
    cli(PUSH)
    [rows] = [pq.read_table(pa.BufferReader(blob)).to_pylist() for blob in hub.blobs.values()]
    assert rows[0]["detail"] == "OSError: <name> on <name> cannot open <path> for <name>, said <name>"
    assert rows[0]["detail"] in shown
    sent = repr((rows, hub.received)).lower()
    assert [word for word in ("walrus", "quokka", "narwhal", "secret", "dgx-a17") if word in sent] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at /opt/x/k.py:12, in f", "at <path>, in f"),
        ("see ~/notes and src/model.py", "see <path> and <path>"),
        (r"no C:\Users\someone\k.dll or \\files\share", "no <path> or <path>"),
        ('File "/data/cut off in the midd', "File <path>"),
        ("to tcp://head:29500 (someone@login)", "to <address> (<address>)"),
        ("peer 192.0.2.7:443, 2001:db8::7 or gpu.example.org", "peer <address>, <address> or <name>"),
        ("\x1b[31mred", " [31mred"),
        ("torch.bfloat16 on cuda:0 (sm_90): at::add got 3 / 4.5 in float32", None),
    ],
)
def test_a_librarys_message_loses_places_and_keeps_its_meaning(text, expected):
    assert Scrubber([]).record(record("aten", 1, status="crash", detail=text)).detail == (expected or text)


@pytest.mark.parametrize("request_", ["preupload", "objects/batch", "PUT", "commit"])
@pytest.mark.parametrize(
    ("fault", "message"), [(403, "token with write access"), (429, "limiting your"), ("cut", "check the connection")]
)
def test_a_failed_push_says_why_and_can_be_repeated(cli, hub, request_, fault, message):
    keep([record("aten", 1, 1.0)])
    hub.faults[request_] = fault
    assert message in cli(PUSH, expect=1)
    assert list(hub.refs) == ["main"]
    hub.faults.clear()
    assert "discussions/1" in cli(PUSH)


def test_a_push_needs_records_a_dataset_and_a_token(cli, hub, monkeypatch):
    assert "holds no records" in cli(PUSH, expect=2)
    keep([record("aten", 1, 1.0)])
    assert "did you mean 'rms_norm'" in cli(f"{PUSH} rmsnorm", expect=2)
    assert "set POPCORN_REPORTS_REPO" in cli("push", expect=2)
    monkeypatch.delenv("HF_TOKEN")
    assert "set HF_TOKEN" in cli(PUSH, expect=1)
