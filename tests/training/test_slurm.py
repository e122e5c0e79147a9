"""The manual's job script, with stand-ins for a cluster's commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.run import parse_args

from tsm.cli import _parse

COMMANDS = {
    "scontrol": "printf 'node1\\nnode2\\n'",
    "getent": 'echo "address-of-$2 STREAM $2"; echo "address-of-$2 DGRAM"',
    "ip": 'echo "$3 via gateway dev to-$3 src own uid 0"; echo "    cache"',
    "srun": 'echo "$1 $2"; shift 2; SLURM_NODEID=0 "$@"; SLURM_NODEID=1 "$@"',
    "torchrun": 'echo "$GLOO_SOCKET_IFNAME $*"',
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs bash and GNU grep")
def test_each_node_gets_its_cpus_and_the_interface_to_its_neighbour(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/long-runs.md").read_text(encoding="utf-8")
    script = re.search(r"#!/bin/bash.*?(?=```)", manual, re.DOTALL)[0]
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "96"}
    job["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    output = subprocess.check_output(["bash", "-euc", script], env=job, text=True)

    cpus, *lines = output.splitlines()
    assert cpus == "--cpus-per-task 96"
    for line, (own, other) in zip(lines, [("node1", "node2"), ("node2", "node1")], strict=True):
        interface, *words = line.split()
        assert interface == f"to-address-of-{other}"
        launch = parse_args(words)
        assert (launch.nnodes, launch.local_addr, launch.rdzv_endpoint) == ("2", own, "node1:29500")
        assert _parse(launch.training_script_args)[1].resume
