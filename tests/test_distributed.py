import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_gloo_available(), reason="needs Gloo on Linux")
def test_two_ranks_choose_alike_whatever_their_caches_and_shapes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *launch, TESTS / "support" / "two_ranks.py", tmp_path],
        env={**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert (first.pop("alone"), second.pop("alone")) == ("a", "b")
    assert first == second
    assert {first["same call"], *first["any order"].values(), *first["ddp"][0], *first["fsdp"][0]} <= {"a", "b"}
    assert (first["one cache"], len(first["ddp"][0]), first["dtensor"]) == ("a", 2, "DTensor")
    assert first["ddp"][1] == pytest.approx(first["fsdp"][1], rel=1e-5)
