"""Print a command's seconds and peak resident MB. Its parent must be small, as this script is."""

import resource
import subprocess
import sys
import time

start = time.perf_counter()
done = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, close_fds=False, check=False)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)
sys.exit(done.returncode)
