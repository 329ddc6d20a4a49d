"""`tuner search matmul` from empty caches, through a real Dask scheduler and one worker on this machine.

The run is written as JSON, so that `optimum.py` can race its winners against those of a local search.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from cold_start import empty_caches, tuner
from loopback_cluster import LoopbackCluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `tuner search`.")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("-o", "--output", type=Path, default=Path("cluster.json"))
    options, others = parser.parse_known_args()
    with empty_caches() as env, LoopbackCluster(env) as cluster:
        cluster.add_worker()
        cluster.wait_for(1)
        try:
            command = ["search", "matmul", "--gpu", options.gpu, "--cluster", cluster.address, *others]
            found, seconds = tuner(command, env)
        except subprocess.CalledProcessError as error:
            sys.exit(f"{cluster.log()}\nThe search exited with code {error.returncode}. Dask's log is above.")
    results = found["results"]
    options.output.write_text(json.dumps({"flags": "--cluster", "seconds": seconds, "results": results}))
    trials = sum(result["trials"] for result in results)
    print(f"{len(results)} shapes on {results[0]['gpu']}, {trials:,} trials in {seconds:.1f} s: {options.output}")


if __name__ == "__main__":
    main()
