"""Who leads an elastic job. Each `Lease` stands for one node, and none of them listens."""

import shutil
from dataclasses import replace

import pytest

from dsbackend.errors import CommunicationError
from dsbackend.launch import lease as lease_module
from dsbackend.launch.job import Job
from dsbackend.launch.lease import Lease
from dsbackend.launch.resources import Node
from dsbackend.launch.signals import Signals

JOB = Job([Node(name, (0,)) for name in "abc"], [], [], "127.0.0.1", min_nodes=1, heartbeat_timeout=10)


@pytest.fixture
def leader_within(monkeypatch):
    """Search for a leader for so many seconds of a pretend clock, and return its node."""

    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            self.meanwhile()
            self.signals.stop = self.now >= self.end

    clock = Clock()
    monkeypatch.setattr(lease_module, "time", clock)
    monkeypatch.setattr(lease_module, "is_listening", lambda *_: False)

    def search(seconds, lease, meanwhile=lambda: None):
        clock.end, clock.meanwhile, clock.signals = clock.now + seconds, meanwhile, Signals(0)
        leader = lease.find_leader(clock.signals)
        if leader:
            lease.announce(leader)
        return leader and leader.node_rank

    return search


def leases_in(folder):
    return [Lease(replace(JOB, rendezvous_dir=str(folder)), node, 29500) for node in range(3)]


@pytest.fixture
def leases(tmp_path, leader_within):
    """Of a job that node 0 leads."""
    leases = leases_in(tmp_path / "shared")
    assert leader_within(100, leases[1]) is None
    assert leader_within(1, leases[0]) == 0
    for lease in leases * 2:
        assert lease.tend()
    return leases


def test_a_node_takes_over_only_when_the_lease_has_lapsed_and_the_old_leader_notices(leases, leader_within):
    assert leader_within(100, leases[1], meanwhile=leases[0].tend) is None
    assert leader_within(10, leases[1]) is None
    assert leader_within(12, leases[1]) == 1
    assert (leases[0].tend(), leases[1].tend()) == (False, True)
    for other in (0, 2):
        assert leader_within(100, leases[other], meanwhile=leases[1].tend) is None


def test_a_released_lease_is_taken_at_once_and_by_one_node(leases, leader_within):
    leases[0].release()
    assert (leader_within(1, leases[2]), leader_within(9, leases[1])) == (2, None)


def test_a_copy_of_the_folder_lets_no_node_lead(tmp_path, leases, leader_within):
    copy = shutil.copytree(tmp_path / "shared", tmp_path / "copy")
    assert leader_within(100, leases_in(copy)[1]) is None


def test_the_first_node_leads_a_job_that_starts_again(tmp_path, leases, leader_within):
    leases[0].release()
    again = leases_in(tmp_path / "shared")
    assert (leader_within(15, again[1]), leader_within(1, again[0])) == (None, 0)


def test_a_node_that_was_cut_off_does_not_start_an_ended_job_again(leases, leader_within):
    leases[0].remove()
    with pytest.raises(CommunicationError, match="has ended without this host"):
        leader_within(100, leases[1])
