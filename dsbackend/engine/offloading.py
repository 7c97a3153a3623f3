"""The engine's methods that move state while it runs."""

from collections.abc import Mapping

from torch.nn import Parameter

from dsbackend.zero.policy import Policy


class Offloading:
    def _first_placement(self, policy: Policy, groups: Mapping[Parameter, int]) -> Policy:
        """The policy to build the shards with."""
        return policy

    def _review_placement(self) -> None:
        """Called after every update."""
