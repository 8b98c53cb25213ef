"""A Slurm cluster of our two hosts, with all its files in one folder."""

import os
import shutil
import time

import pytest

from tests.runtime.hosts import NAMES

CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Cluster:
    def __init__(self, hosts, folder):
        tools = {
            name: shutil.which(name, path="/usr/sbin:/usr/bin") for name in ("munged", "slurmctld", "slurmd", "srun")
        }
        if os.geteuid() or None in tools.values():
            pytest.skip("this needs root, and Debian's munge, slurmctld, slurmd and slurm-client")
        self._hosts, self._environment = hosts, {"SLURM_CONF": folder / "slurm.conf", "HYPER_PARALLEL_TIMEOUT": 60}
        (folder / "state").mkdir(parents=True)
        # A job that is requeued waits for its credentials to expire.
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder).replace("socket\n", "socket,cred_expire=5\n"))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        hosts.start(0, tools["munged"], "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, hosts)
        self.start(tools["slurmctld"], "-D", "-c")
        for host, name in enumerate(NAMES):
            (folder / f"spool-{name}").mkdir()
            hosts.start(host, tools["slurmd"], "-D", "-N", name, **self._environment)
        wait_until(lambda: self.ask("sinfo", "-ho", "%D %T") == "2 idle", hosts)
        hosts.callback(self._cancel_all)

    def start(self, *command, **environment):
        return self._hosts.start(0, *command, **self._environment, **environment)

    def ask(self, *command, **environment):
        return self._hosts.ask(0, *command, **self._environment | environment)

    def _cancel_all(self):
        self.ask("scancel", "--partition=all", "--signal=KILL", "--full")
        wait_until(lambda: not self.ask("squeue", "-h", "--states=running,suspended,completing"), self._hosts)


def wait_until(done, hosts, seconds=200):
    deadline = time.monotonic() + seconds
    while not done():
        assert time.monotonic() < deadline, hosts.log(0)[-4000:] + hosts.log(1)[-4000:]
        time.sleep(0.1)
