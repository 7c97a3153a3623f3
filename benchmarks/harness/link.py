"""A throttled link between the ranks: `tc tbf` on the loopback of a network namespace of the benchmark's own.

    link.add_argument(parser)
    options = parser.parse_args()
    link.throttle(options.link)  # Before anything that should not run twice.

All ranks and both directions share the one rate. Shared memory would bypass the link, so give dsbackend's jobs
`transport=link.TRANSPORT`. It needs Linux, iproute2 and the right to make a user namespace, but not root.
"""

import argparse
import os
import shutil
import subprocess
import sys

import psutil

from benchmarks.harness.arguments import positive

# Its collectives send as many bytes as NCCL's. Gloo's own reduce-scatter is a whole all-reduce.
TRANSPORT = "tcp"

_INSIDE = "DSBACKEND_BENCHMARK_LINK"
# The bucket holds a few of the loopback's 64 KiB packets, and the queue is long enough to drop none.
_QUEUE = "burst 256kb limit 256mb"
_SET_UP = f'ip link set lo up && tc qdisc add dev lo root tbf rate "$0"mbit {_QUEUE} && exec "$@"'


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--link", type=positive, metavar="MBITS", help="throttle the ranks' link to this many Mbit/s")


def throttled(command: list[str], megabits: int) -> list[str]:
    """The command line that runs `command` in a new namespace. The machine's own loopback is never touched."""
    return ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", _SET_UP, str(megabits), *command]


def set_rate(megabits: int | None) -> None:
    """Change the rate after `throttle`. None lifts the limit."""
    if _INSIDE not in os.environ:
        raise RuntimeError("Call `throttle` first. This would change the machine's own loopback.")
    queue = ["pfifo", "limit", "100000"] if megabits is None else ["tbf", "rate", f"{megabits}mbit", *_QUEUE.split()]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *queue], check=True)


def bytes_sent() -> int:
    """By all ranks so far, with the packets' headers."""
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def throttle(megabits: int | None) -> None:
    """Start this program again behind the link. It returns only there, or at once if there is no rate."""
    if megabits is None or os.environ.get(_INSIDE) == str(megabits):
        return
    environment = os.environ | {_INSIDE: str(megabits), "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool, path=environment["PATH"])]:
        sys.exit(f"A throttled link needs {' and '.join(missing)}. Install util-linux and iproute2.")
    trial = subprocess.run(throttled(["true"], megabits), env=environment, capture_output=True, text=True, check=False)
    if trial.returncode:
        sys.exit(f"This machine does not allow a throttled link in a network namespace: {trial.stderr.strip()}")
    command = throttled([sys.executable, *sys.orig_argv[1:]], megabits)
    os.execvpe(command[0], command, environment)
