"""`dsbackend run` over real ssh, on two hosts that are network namespaces. `make test-hosts` runs it, as root.

The namespaces are joined to each other and to nothing else, and the launcher runs inside one of them.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from tests.launch.launching import PROGRAMS, left_by, ranks_of_attempt, signal_every_process
from tests.support.commands import DSBACKEND, finish, is_running, run_command, started, wait_until
from tests.support.resumable_job import JOB, assert_undisturbed, held_rank, logged

pytestmark = pytest.mark.slow

ADDRESSES = {"alpha": "203.0.113.1", "beta": "203.0.113.2"}
SSH_PORT = 2222
AWKWARD = ["two words", "", "$HOME $$ `touch ran`", "'; touch ran #", '"', "é\n"]


def tool(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def sh(*command):
    subprocess.run([str(word) for word in command], check=True, timeout=30)


def namespace(host):
    return f"dsbackend-{os.getpid()}-{host}"


def inside(host):
    return [tool("ip"), "netns", "exec", namespace(host)]


def connect_namespaces(cleanup):
    ip = tool("ip")
    for host in ADDRESSES:
        sh(ip, "netns", "add", namespace(host))
        cleanup.callback(sh, ip, "netns", "delete", namespace(host))
    # Each end of the cable is named after its host, which tells a rank where it is.
    sh(ip, "-n", namespace("alpha"), "link", "add", "alpha", "type", "veth", "peer", "beta", "netns", namespace("beta"))
    for host, address in ADDRESSES.items():
        sh(ip, "-n", namespace(host), "address", "add", f"{address}/24", "dev", host)
        sh(ip, "-n", namespace(host), "link", "set", host, "up")
        sh(ip, "-n", namespace(host), "link", "set", "lo", "up")


def start_sshd(host, folder, cleanup):
    settings = {
        "ListenAddress": f"{ADDRESSES[host]}:{SSH_PORT}",
        "HostKey": folder / "host_key",
        "AuthorizedKeysFile": folder / "user_key.pub",
        "PasswordAuthentication": "no",
        "UsePAM": "yes",
        "StrictModes": "no",  # The keys are under the temporary folder.
        "PidFile": "none",
        "SetEnv": f"GLOO_SOCKET_IFNAME={host} HOME={folder}",
    }
    (folder / host).write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    log = folder / f"{host}.log"
    cleanup.enter_context(started([*inside(host), tool("sshd"), "-D", "-f", folder / host, "-E", log], folder))
    wait_until(lambda: log.exists() and "listening" in log.read_text(), deadline=10)


@pytest.fixture(scope="module")
def ssh_options(tmp_path_factory):
    if os.geteuid() != 0 or not all(map(tool, ["ip", "ssh", "sshd"])):
        pytest.skip("needs root, iproute2, openssh-client and openssh-server")
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host_key", "user_key"):
        sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
    aliases = {**ADDRESSES, "absent": "203.0.113.3"}
    (folder / "config").write_text(
        f"IdentityFile {folder / 'user_key'}\nIdentitiesOnly yes\nUserKnownHostsFile {folder / 'known_hosts'}\n"
        + "".join(f"Host {host}\n  HostName {address}\n" for host, address in aliases.items())
    )
    os.makedirs("/run/sshd", exist_ok=True)  # sshd does not start without it.
    with contextlib.ExitStack() as cleanup:
        connect_namespaces(cleanup)
        for host in ADDRESSES:
            start_sshd(host, folder, cleanup)
        yield shlex.join(["-F", str(folder / "config")])


@pytest.fixture
def work(tmp_path):
    folder = tmp_path / "a folder's $name"
    folder.mkdir()
    (folder / "hosts").write_text("alpha slots=1\nbeta slots=2\n")
    return folder


@pytest.fixture
def shell(ssh_options, work):
    return {"PDSH_SSH_ARGS_APPEND": ssh_options, "GLOO_SOCKET_IFNAME": None, "HOME": work}


def launch(*arguments, on="alpha"):
    return [*inside(on), *DSBACKEND, "run", "--hostfile", "hosts", "--ssh_port", SSH_PORT, *arguments]


def test_a_job_spans_both_hosts_and_restarts_on_both(work, shell):
    (work / ".deepspeed_env").write_text("FROM_FILE=a b; `touch ran`\n")
    (work / "activate").write_text("export FROM_SCRIPT=yes\n")
    command = launch("--max_restarts", 1, "--venv_script", "activate", PROGRAMS, "sum_ranks", *AWKWARD)
    status, output = run_command(command, work, **shell, NCCL_DEBUG="WARN", NOT_SENT="1")

    assert status == 0, output
    assert output.count("Rank 2 (on beta) failed first") == 1
    for rank, (host, local_rank) in enumerate([("alpha", "0"), ("beta", "0"), ("beta", "1")]):
        seen = json.loads((work / f"rank{rank}.json").read_text())
        assert (seen["total"], seen["attempt"], seen["arguments"]) == (6, 1, AWKWARD)
        assert host in seen["interfaces"]
        names = ["LOCAL_RANK", "MASTER_ADDR", "NCCL_DEBUG", "FROM_FILE", "FROM_SCRIPT", "NOT_SENT"]
        expected = [local_rank, ADDRESSES["alpha"], "WARN", "a b; `touch ran`", "yes", None]
        assert [seen["env"].get(name) for name in names] == expected
    assert not (work / "ran").exists()


def test_a_failure_on_one_host_is_told_from_its_echo_on_the_other(work, shell):
    status, output = run_command(launch(PROGRAMS, "last_rank_fails", "raises"), work, **shell)
    assert status == 1, output
    _, found, after = output.partition("Rank 2 (on beta) failed first")
    assert found, output
    assert "ValueError: the real cause" in after


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_launcher_on_either_host(work, shell, stop):
    with started(launch(PROGRAMS, "linger"), work, **shell) as launcher:
        wait_until(lambda: len(list(work.glob("pids*.json"))) == 3)
        launcher.send_signal(stop)
        status, output = finish(launcher, deadline=30)
    assert status == (130 if stop == signal.SIGINT else -stop), output
    pids = [pid for path in work.glob("pids*.json") for pid in json.loads(path.read_text())]
    wait_until(lambda: not any(map(is_running, pids)), deadline=5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_ssh_survives_a_signal_to_every_process_while_the_ranks_save(work, shell, number):
    with started(launch(PROGRAMS, "save_when_warned"), work, **shell) as launcher:
        wait_until(lambda: len(list(work.glob("pids*.json"))) == 3)
        signal_every_process(launcher, number)
        status, output = finish(launcher, deadline=30)
    assert (status, "ssh could not" in output) == (143 if number == signal.SIGTERM else 0, False), output
    assert [seen["caught"] for seen in left_by(work, "rank", 3)] == [[number]] * 3


def test_a_host_that_is_not_there_is_named(work, shell):
    (work / "hosts").write_text("alpha slots=1\nabsent slots=1\n")
    status, output = run_command(launch(PROGRAMS, "describe"), work, deadline=60, **shell)
    assert status == 255
    assert "ssh could not reach absent" in output


ELASTIC = ["--min_nodes", 1, "--heartbeat_timeout", 10]


def set_cable(host, state):
    sh(tool("ip"), "-n", namespace(host), "link", "set", host, state)


@contextlib.contextmanager
def unplugged(host):
    set_cable(host, "down")
    try:
        yield
    finally:
        set_cable(host, "up")


def kill_node_of(rank_pid):
    """The rank, its loader's workers and its launcher."""
    launcher = psutil.Process(rank_pid).parent()
    for process in [launcher, *launcher.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(("lost", "other"), [("beta", "alpha"), ("alpha", "beta")])
def test_with_a_host_lost_and_restored_the_losses_are_those_of_an_undisturbed_run(work, shell, lost, other):
    (work / "hosts").write_text("alpha slots=1\nbeta slots=1\n")
    for step in (3, 5):
        (work / f"hold {step}").touch()
    with started(launch(*ELASTIC, JOB, 2, on=other), work, **shell) as launcher:
        pids = {host: held_rank(work, step=3, rank=rank) for rank, host in enumerate(ADDRESSES)}
        with unplugged(lost):  # First, so that no connection is closed, as when the power fails.
            kill_node_of(pids[lost])
            (work / "hold 3").unlink()
            held_rank(work, step=5, rank=0)
        status, output = finish(launcher)
    assert (status, f"Lost {lost}" in output) == (0, True), output
    # The last checkpoint before the loss is of step 2. For the return, the job saves step 6 and exits before its log.
    assert_undisturbed(work, [(1, 2), (2, 2), (3, 2), (3, 1), (4, 1), (5, 1), (7, 2), (8, 2)])


def test_a_job_waits_while_its_hosts_do_not_divide_the_batch(work, shell):
    (work / "hosts").write_text("alpha slots=2\nbeta slots=1\n")
    log = work / "log"
    log.touch()
    with contextlib.ExitStack() as stack:
        with unplugged("beta"):
            command = ["sh", "-c", 'exec "$@" > log 2>&1', "sh", *launch(*ELASTIC, JOB, 3)]
            launcher = stack.enter_context(started(command, work, **shell))
            wait_until(lambda: "no multiple of 4. Waiting for the hosts to change" in log.read_text(), deadline=120)
        assert finish(launcher)[0] == 0, log.read_text()
    assert [line[:2] for line in logged(work)] == [[step, 3] for step in range(1, 9)]


def test_of_a_job_that_is_split_only_one_half_goes_on(work, shell):
    (work / "hosts").write_text("alpha slots=1\nbeta slots=1\n")
    flags = ["--hostfile", "hosts", "--no_ssh", "--master_addr", ADDRESSES["alpha"], *ELASTIC]
    nodes = [
        [*inside(host), *DSBACKEND, "run", *flags, "--node_rank", rank, PROGRAMS, "hold_a_lock"]
        for rank, host in enumerate(ADDRESSES)
    ]
    with started(nodes[0], work, **shell) as alpha, started(nodes[1], work, **shell) as beta:
        first = ranks_of_attempt(work, 0, 2)
        with unplugged("beta"):  # Both hosts still reach the working folder.
            [alone] = ranks_of_attempt(work, 1, 1)
            time.sleep(25)  # Time for beta to take over and start its rank, if it were to.
            assert (alone["MASTER_ADDR"], is_running(first[1]["pid"])) == (ADDRESSES["alpha"], False)
        ranks_of_attempt(work, 2, 2)
        (work / "enough").touch()
        results = [finish(alpha), finish(beta)]
    assert ([status for status, _ in results], (work / "split").exists()) == ([0, 0], False), results
