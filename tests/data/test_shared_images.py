"""The table of decoded images that a machine's ranks share. tests/training/test_cluster.py uses it on real ranks."""

import pickle
import sys

import numpy as np
import pytest

from zoo.data.shared_images import create_shared_images
from zoo.utils import distributed


@pytest.mark.skipif(sys.platform != "linux", reason="memfd is not available")
def test_table_is_sized_for_the_local_ranks_and_stays_shared_when_pickled(monkeypatch):
    def gather_candidates(candidate):
        path = candidate and candidate[0]  # On another machine, the same path names another file.
        return [(path, "another-memfd"), ("/proc/0/fd/3", "missing"), candidate, candidate]

    monkeypatch.setattr(distributed, "get_world_size", lambda: 4)
    monkeypatch.setattr(distributed, "all_gather_object", gather_candidates)
    table = create_shared_images(10, (4, 4, 3), max_bytes=2 * 48)
    worker_table, pixels = pickle.loads(pickle.dumps(table)), np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    for index in range(1, 10):
        worker_table.write_image(index, pixels + index, 1.5)
    assert [index for index in range(10) if table.read_image(index)] == [1, 2, 3]
    actual, aspect = table.read_image(3)
    assert np.array_equal(actual, pixels + 3) and aspect == 1.5
