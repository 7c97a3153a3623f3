"""Keeps the master port for one job, while leaving it free for rank 0 to listen on."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from dsbackend.errors import CommunicationError
from dsbackend.launch.job import DEFAULT_PORT, Job

_TRIES = 10


@contextmanager
def reserve_master_port(job: Job) -> Iterator[int]:
    """Seconds pass before rank 0 listens, and a second job that chose the same port would mix its ranks with ours.

    So each launcher holds the UDP port of that number, as a lock that the kernel releases.
    """
    is_fixed = job.master_port or len(job.nodes) > 1
    ports = [job.master_port or DEFAULT_PORT, *([] if is_fixed else [0] * _TRIES)]  # With 0 the system chooses.
    for port in ports:
        with socket.socket(type=socket.SOCK_DGRAM) as lock:
            try:
                with socket.create_server(("", port)) as probe:
                    lock.bind(probe.getsockname())
            except OSError as error:
                cause = os.strerror(error.errno or 0)
                continue
            yield lock.getsockname()[1]
            return
    raise CommunicationError(f"Cannot listen on {job.master_addr}:{ports[0]}: {cause}. Pick another --master_port.")
