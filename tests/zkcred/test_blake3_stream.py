import pytest
from blake3 import blake3

from zkcred.blake3_stream import stream_bytes

KEY = bytes(range(200, 232))


@pytest.mark.parametrize("start", [0, 1, 63, 64, 1000, 64 * 2**32 - 200, 2**50])
@pytest.mark.parametrize("count", [0, 1, 64, 511, 5000])
def test_the_stream_is_that_of_the_blake3_package(start, count):
    assert stream_bytes(KEY, start, count).tobytes() == blake3(key=KEY).digest(count, seek=start)
