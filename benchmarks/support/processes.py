"""The time and peak memory of a whole command."""

import json
import subprocess
import sys

# A child's peak starts from its parent's, so a small process of its own runs each command.
_WATCH = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, text=True).stdout
wall, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([wall, used.ru_utime + used.ru_stime, peak / 1e6, output]))
"""


def watched_python(*arguments: object) -> tuple[dict[str, float], str]:
    """Run Python. Give its output too. The peak is that of its largest process."""
    command = [sys.executable, "-c", _WATCH, sys.executable, *map(str, arguments)]
    wall, cpu, peak, output = json.loads(subprocess.check_output(command))
    return {"wall s": wall, "CPU s": cpu, "peak MB": peak}, output
