import json
import os
import shlex
import socket
import sys
import time

import pytest

from hub.server import Hub
from popcorn._cli import main


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.delenv("POPCORN_REPORTS_REPO", raising=False)

    def run(command, expect=0):
        status = main(["bench", *shlex.split(command)])
        out, err = capsys.readouterr()
        assert status == expect, out + err
        return json.loads(out) if "--json" in command else out + err

    return run


def _client_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The client reads its environment on import, so these tests get a copy of their own, aimed at the server."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
        for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"):
            patch.setenv(name, "1")
        for name in _client_modules():
            patch.delitem(sys.modules, name)
        look_up = socket.getaddrinfo

        def only_the_server(host, port, *args, **kwargs):
            assert (host, port) == hub.server_address
            return look_up(host, port, *args, **kwargs)

        patch.setattr(socket, "getaddrinfo", only_the_server)
        yield hub
        hub.shutdown()
        for name in _client_modules():
            del sys.modules[name]


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    from huggingface_hub import constants

    assert server.url == constants.ENDPOINT
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_TOKEN", "writer")
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.001)))  # between the client's retries
    server.reset()
    return server
