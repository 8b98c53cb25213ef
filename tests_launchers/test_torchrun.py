"""torchrun's elastic agent."""

import sys

from tests_launchers.runs import STEPS, Run
from tests_launchers.slurm import wait_until

AGENT = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", "--max-restarts=3", "--rdzv-id=job"]
AGENT += ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "--rdzv-conf=last_call_timeout=3"]
# Without it torch 2.13's agents never tell a host that joins late where their store is, and start no workers.
OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
# Rank 1 fails while rank 0 is busy, so only its own host counts a restart.
FAILS_ONCE = """
import os, pathlib, time, hyper_parallel as hp
is_first = not pathlib.Path("failed").exists()
hp.barrier()
if is_first and hp.get_rank() == 1:
    pathlib.Path("failed").touch()
    os._exit(1)
time.sleep(100 * is_first)
hp.barrier()
print("done after", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def test_hosts_that_count_their_restarts_differently_meet_again(hosts, tmp_path):
    (tmp_path / "script.py").write_text(FAILS_ONCE)
    agents = [hosts.start(host, *AGENT, "--nnodes=2", "script.py", HYPER_PARALLEL_TIMEOUT=60) for host in range(2)]
    assert [agent.wait(200) for agent in agents] == [0, 0], hosts.log(0) + hosts.log(1)
    assert "done after 0" in hosts.log(0) and "done after 1" in hosts.log(1)
    assert "RankTimeoutError" not in hosts.log(0) + hosts.log(1)


def test_a_host_leaves_and_comes_back_and_the_curve_is_that_of_an_unbroken_run(hosts, tmp_path):
    def agent(host):
        return hosts.start(host, *AGENT, "--nnodes=1:2", "train.py", HYPER_PARALLEL_TIMEOUT=60, **OWN_STORE)

    (run := Run(tmp_path)).allow(3)
    first, second = agent(0), agent(1)
    wait_until(lambda: (3, 2) in run.steps(), hosts, 60)
    hosts.kill_with_children(second)
    run.allow(7)
    wait_until(lambda: (7, 1) in run.steps(), hosts, 90)
    second, taken = agent(1), len(run.steps())
    wait_until(lambda: run.steps()[taken:] and run.steps()[-1][1] == 2, hosts, 90)
    run.allow(STEPS + 1)
    assert [first.wait(200), second.wait(200)] == [0, 0], hosts.log(0) + hosts.log(1)
    assert run.steps()[-1] == (STEPS, 2)
    run.assert_unbroken()
