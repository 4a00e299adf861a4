"""Directory locks on a file system without `flock`."""

import errno
import subprocess
import sys

import pytest

import zoo
from zoo.utils import atomic_directory

fcntl = pytest.importorskip("fcntl")

LEASE_SECONDS = 2.0
HOLDER = f"""
import errno, fcntl, pathlib, socket, sys
def fail_flock(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, socket.gethostname = fail_flock, lambda: "another-node"
from zoo.utils import atomic_directory
atomic_directory.LEASE_SECONDS = {LEASE_SECONDS}
with atomic_directory.lock_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    input()
"""


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_lock_of_another_node_blocks_only_until_its_holder_is_killed(code, model, tmp_path, monkeypatch):
    def fail_flock(*arguments):
        raise OSError(code, "flock is not supported")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    monkeypatch.setattr(atomic_directory, "LEASE_SECONDS", LEASE_SECONDS)
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline().strip() == b"locked"
        with pytest.raises(zoo.ZooError, match="A run is writing"):
            model.save_pretrained(tmp_path)
        holder.kill()
    assert b"another-node" in (tmp_path / ".zoo-lock-lease").read_bytes()
    model.save_pretrained(tmp_path)
    assert zoo.load(tmp_path).labels == model.labels and not list(tmp_path.glob(".*"))
