"""The time of a collective or a message on a cluster's links."""

from typing import NamedTuple

from dsbackend.plan.hardware import Hardware, Link


class Transfer(NamedTuple):
    """Communication that may run beside computation."""

    seconds: float = 0
    hideable: float = 0

    def plus(self, other: "Transfer", times: float = 1) -> "Transfer":
        return Transfer(self.seconds + other.seconds * times, self.hideable + other.hideable * times)

    def exposed(self, computation: float) -> float:
        """What it adds to so many seconds of computation."""
        return self.seconds - self.hideable * min(computation / self.seconds, 1) if self.seconds else 0


class Ranks(NamedTuple):
    """A group of `size` ranks that lie `stride` apart."""

    hardware: Hardware
    size: int
    stride: int

    @property
    def on_a_node(self) -> int:
        return min(max(self.hardware.gpus_per_node // self.stride, 1), self.size)

    def ring(self, nbytes: float) -> Transfer:
        """An all-gather or a reduce-scatter of a tensor that has `nbytes` in full. An all-reduce is both.

        NCCL's rings leave a node through the network cards of all the group's ranks on it.
        """
        node, network = self.hardware.node, self.hardware.network
        if self.on_a_node == self.size:
            link, speed = node, node.gb_per_s
        else:
            link, speed = network, network.gb_per_s * self.on_a_node
            speed = min(speed, node.gb_per_s) if self.on_a_node > 1 else speed
        crossings = self.size // self.on_a_node - 1
        latency = crossings * network.latency_us + (self.size - 1 - crossings) * node.latency_us
        return _over(link, latency * 1e-6 + nbytes * (self.size - 1) / self.size / (speed * 1e9))

    def all_to_all(self, nbytes: float) -> Transfer:
        """Each rank divides `nbytes` among all."""
        shares = ((self.hardware.node, self.on_a_node - 1), (self.hardware.network, self.size - self.on_a_node))
        return max((_message(link, nbytes * peers / self.size) for link, peers in shares if peers), default=Transfer())

    def send(self, nbytes: float) -> Transfer:
        """To the next rank, over the slowest link of the group."""
        return _message(self.hardware.node if self.on_a_node == self.size else self.hardware.network, nbytes)


def _message(link: Link, nbytes: float) -> Transfer:
    return _over(link, link.latency_us * 1e-6 + nbytes / (link.gb_per_s * 1e9))


def _over(link: Link, seconds: float) -> Transfer:
    return Transfer(seconds, seconds * link.overlap)
