import os
import subprocess
import sys

import numpy as np
import pytest

from ringrl.core.specs import WeightSpec
from ringrl.shm.memory import reserve
from ringrl.shm.weights import WeightsReader, WeightsWriter, weights_memory_bytes

SPECS = {"matrix": WeightSpec((300, 300), "float32"), "count": WeightSpec((), "int64")}

PUBLISH_FOR_EVER = f"""
import sys, numpy as np
from ringrl.shm.weights import WeightsWriter
from ringrl.core.specs import WeightSpec
writer = WeightsWriter(int(sys.argv[1]), {SPECS})
while True:
    n = writer.version + 1
    writer.publish({{"matrix": np.broadcast_to(n, (300, 300)), "count": np.array(n)}}, n)
"""


def weights(value):
    return {"matrix": np.full((300, 300), value), "count": np.array(value)}


@pytest.fixture
def fd():
    fd = reserve("test-weights", weights_memory_bytes(SPECS))
    yield fd
    os.close(fd)


def test_a_reader_gets_the_newest_version_once(fd):
    writer, reader = WeightsWriter(fd, SPECS), WeightsReader(fd, SPECS)
    assert reader.read_newer() is None
    for value in (1, 2, 3):
        writer.publish(weights(value), env_steps=10 * value)
    assert (reader.read_newer()["matrix"] == 3).all()
    assert (reader.version, reader.env_steps) == (3, 30)
    assert reader.read_newer() is None


def test_a_damaged_version_falls_back_to_the_one_before(fd):
    writer = WeightsWriter(fd, SPECS)
    for value in (1, 2):
        writer.publish(weights(value), 0)
    os.pwrite(fd, b"torn", 1000)
    assert WeightsReader(fd, SPECS).read_newer()["count"] == 1


def test_no_copy_is_torn_while_another_process_publishes(fd):
    reader = WeightsReader(fd, SPECS)
    command = [sys.executable, "-c", PUBLISH_FOR_EVER, str(fd)]
    with subprocess.Popen(command, pass_fds=[fd]) as publisher:
        try:
            copies = 0
            while copies < 200:
                assert publisher.poll() is None
                if (arrays := reader.read_newer()) is not None:
                    assert (arrays["matrix"] == reader.version).all()
                    assert arrays["count"] == reader.version
                    copies += 1
        finally:
            publisher.kill()
    assert WeightsWriter(fd, SPECS).version >= reader.version


def test_weights_of_another_shape_are_refused(fd):
    with pytest.raises(ValueError, match="matrix"):
        WeightsWriter(fd, SPECS).publish(weights(1) | {"matrix": np.zeros(300)}, 0)
