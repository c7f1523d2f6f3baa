import base64
import gzip
import json
import os
import re
import sys
import webbrowser
from dataclasses import replace

import pytest
import torch

import popcorn
from popcorn import _registry
from popcorn._cli import main
from popcorn._explorer import packing
from popcorn._explorer.definition import definition
from popcorn._explorer.measurements import measurements
from popcorn._records import store
from popcorn._records.record import CALL, JOB
from popcorn.spec._case import Case
from support.explored import case, record, toy_op, toy_records


def decoded(packed):
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def block(path, name):
    return decoded(re.search(rf'id="data-{name}">([^<]*)', path.read_text("utf-8"))[1])


def counted(entry):
    return sum(device["records"] for device in entry["devices"])


@pytest.fixture
def opened(monkeypatch):
    addresses = []
    monkeypatch.setattr(webbrowser, "open", lambda address: addresses.append(address) or True)
    monkeypatch.setenv("DISPLAY", ":0")
    return addresses


def test_the_page_has_a_users_op_and_local_records(tmp_path, opened, capsys):
    op, out = toy_op(), tmp_path / "new folder" / "page.html"
    store.append(store.local_store(tmp_path / "cache"), records := toy_records(op))
    assert main(["explore", "scaled_tanh", "swiglu", "--import", "support.toy", "--out", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"page": str(out), "ops": 2, "opened": False}
    index = block(out, "index")
    own, shipped = index["ops"]
    assert (counted(own), index["modules"], opened) == (len(records), ["support.toy"], [])
    assert counted(shipped) > 0
    assert set(block(out, "op-0")["results"]["backend"]) == {"torch", "nimble", "steady", "wrong"}


def test_it_opens_a_browser_only_where_there_is_a_screen(tmp_path, opened, monkeypatch, capsys):
    toy_op()
    assert main(["explore", "scaled_tanh"]) == 0
    assert opened == [(tmp_path / "cache" / "explorer.html").as_uri()]
    monkeypatch.setattr(sys, "platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"):
        monkeypatch.delenv(name, raising=False)
    assert main(["explore", "scaled_tanh"]) == 0
    assert len(opened) == 1
    assert "Open it in a browser" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_pack_what_one_process_does(tmp_path, monkeypatch):
    op, names = toy_op(), ["scaled_tanh", "hgrn"]
    store.append(store.local_store(tmp_path / "elsewhere"), records := toy_records(op))
    with popcorn.config(cache_dir=tmp_path / "elsewhere", skip_reports=True):
        alone = list(packing.pack_known(names))
        monkeypatch.setattr(packing, "_OPS_PER_WORKER", 1)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
        assert list(packing.pack_known(names)) == alone
    assert [counted(packed.entry) for packed in alone] == [len(records), 0]


def test_an_op_is_packed_again_only_when_its_records_or_backends_change(tmp_path, monkeypatch):
    op, reads, read = popcorn.KERNELS["swiglu"], [], packing.known_records
    monkeypatch.setattr(packing, "known_records", lambda names: reads.append(names) or read(names))

    def entry():
        return next(packing.pack_known(["swiglu"])).entry

    first = entry()
    assert (entry(), len(reads)) == (first, 1)
    (tmp_path / "cache" / "explorer" / "swiglu.json").write_text('{"cut sho')
    assert (entry(), len(reads)) == (first, 2)

    def register(fn):
        _registry.IMPLEMENTATIONS["swiglu"].pop("mine", None)
        op.register("mine")(fn)

    register(torch.mul)
    assert entry()["backends"] == [*first["backends"], "mine"]
    small = Case.of({"rows": 2, "hidden": 8}, dict.fromkeys(op._spec.tensors, "bfloat16"), {}, False)
    store.append(store.local_store(tmp_path / "cache"), [record(op, "mine", small, 1.0)])

    def state():
        results = decoded(next(packing.pack_known(["swiglu"])).measurements)["results"]
        return results["state"][results["backend"].index("mine")]

    assert state() == "passed"
    register(torch.add)
    assert state() == "stale"


def test_mistakes_name_the_fix_before_any_work(tmp_path, capsys, monkeypatch):
    toy_op()
    monkeypatch.setattr(packing, "pack", None)
    assert main(["explore", "rms_nrom"]) == 2
    assert "rms_norm" in capsys.readouterr().err
    assert main(["explore", "scaled_tanh", "--out", str(tmp_path)]) == 2
    assert "--out" in capsys.readouterr().err


def test_every_op_has_a_definition():
    for op in popcorn.KERNELS.values():
        found = json.loads(json.dumps(definition(op)))
        assert found["summary"]
        assert f"def {op.__name__}(" in found["source"]
        assert all(parameter["type"] for parameter in found["parameters"])
    assert definition(popcorn.KERNELS["rms_norm"])["stock"] == ["stock"]


def test_a_pass_short_of_every_hazard_is_not_called_passed():
    op = toy_op()
    job, strided = record(op, "nimble", case(8), depth=JOB), case(8).having("strided")
    crash = record(op, "nimble", strided, status="crash", depth=JOB)
    for records, states in [
        ([job], ["checked"]),
        ([replace(job, depth=CALL)], ["unmeasured"]),
        ([replace(record(op, "nimble", case(8)), code=replace(job.code, rules=1))], ["checked"]),
        ([job, crash], ["limited"]),
        ([replace(job, case=strided), crash], ["failed"]),
        ([replace(job, case=case(8).having("frozen")), crash], ["checked", "failed"]),
    ]:
        assert measurements(op, records)["results"]["state"] == states


def test_odd_records_cost_only_their_own_place_in_the_charts():
    op = toy_op()
    renamed = Case.of({"width": 8}, {"input": "no such dtype"}, {}, False)
    records = [record(op, "nimble", renamed, 1.0), replace(record(op, "nimble", case(8), 1.0), error=float("inf"))]
    tables = json.loads(json.dumps(measurements(op, records), allow_nan=False))
    moved = [tables["cases"]["bytes"][position] for position in tables["results"]["case"]]
    assert moved == [None, 2 * (8 * 1024 + 1024 + 8 * 1024)]
