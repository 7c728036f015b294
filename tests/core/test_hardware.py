import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap has no history.
ALLOCATE_TWICE = """
import resource, psutil
from kit.core.hardware import reusing_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(b"x") * 2**27
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

start = psutil.Process().memory_info().rss
with reusing_freed_memory():
    first, second = faults(), faults()
print(first, second, psutil.Process().memory_info().rss - start, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_memory_is_reused_while_training_and_handed_back_after():
    printed = subprocess.run([sys.executable, "-c", ALLOCATE_TWICE], capture_output=True, text=True, check=True).stdout
    first, second, still_held, afterwards = map(int, printed.split())
    assert second < first / 10 < afterwards
    assert still_held < 2**25
