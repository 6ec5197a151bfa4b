"""Print a command's seconds, peak resident MB and CPU seconds.

Its parent must be small, as this script is.
"""

import resource
import subprocess
import sys
import time

start = time.perf_counter()
done = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, close_fds=False, check=False)
seconds = time.perf_counter() - start
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(seconds, peak_bytes / 1e6, usage.ru_utime + usage.ru_stime)
sys.exit(done.returncode)
