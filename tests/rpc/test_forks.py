"""Each test forks in a process of its own, where no server's threads are inside gRPC."""

import subprocess
import sys

import pytest

from tests.rpc.support import running

TRAINING = """
import sys, threading, torch, gpuemb
from gpuemb.rpc import forks

forks.MOST_WAIT = 600  # no fork here may need the limit
module, ids = gpuemb.Embedding(64), torch.arange(2000)
gpuemb.ps.attach(module, sys.argv[1])
module.table.write(ids, torch.ones(2000, 64))
done = threading.Event()

def read_on():
    while not done.wait(0.001):
        module.table.read(ids)

reader = threading.Thread(target=read_on)
reader.start()
try:
    for epoch in range(20):
        module(ids), module(ids), module.prefetch(ids)
        for batch in torch.utils.data.DataLoader(ids, 1000, num_workers=1, multiprocessing_context="fork"):
            assert module(batch).eq(1).all()
finally:
    done.set()
    reader.join()
module(ids), module(ids)
print("trained")
"""

STALLED = """
import os, socket, time
from gpuemb.rpc import forks
from gpuemb.rpc.client import Client

forks.MOST_WAIT = 0.1
silent = socket.create_server(("127.0.0.1", 0))
wait = Client(f"127.0.0.1:{silent.getsockname()[1]}", "test.Service", timeout=600).start("Echo", b"")
while not forks._running:
    time.sleep(0.001)
began = time.monotonic()
if not os.fork():
    os._exit(0)
print("waited", time.monotonic() - began >= 0.1, flush=True)
os._exit(0)
"""


def run(script, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("fork_support", [None, "1"])
def test_a_data_loader_forks_among_lines_prefetches_and_another_threads_calls(tmp_path, monkeypatch, fork_support):
    """gRPC reports on stderr when a fork finds a thread inside it, which is when the child may abort.

    With gRPC's own fork support on, hooks in the wrong order would wait for each other.
    """
    if fork_support:
        monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", fork_support)
    with running("ps", "--dir", tmp_path, "--port", 0) as (_, addresses):
        result = run(TRAINING, addresses["grpc"])
    assert (result.stdout, result.returncode) == ("trained\n", 0), result.stderr
    assert result.stderr.count("skipping fork() handlers") <= 2  # its own timers can cause one


def test_a_stalled_call_delays_a_fork_but_does_not_prevent_it():
    assert run(STALLED).stdout == "waited True\n"
