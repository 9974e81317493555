"""Run a command, and print its wall time, its peak memory and the cores that it kept busy.

A child's peak starts from its parent's, so the parent must be as small as this script.
"""

import json
import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    started = time.perf_counter()
    subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
    seconds, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    cores = (used.ru_utime + used.ru_stime) / seconds
    # Linux counts in units of 1,024 bytes.
    peak = used.ru_maxrss * 1024 / 1e9
    print(json.dumps({"seconds": seconds, "peak_gb": peak, "cores": cores}))
