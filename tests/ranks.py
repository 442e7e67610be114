"""Run a test on two processes, joined by gloo over the loopback interface."""

import os
import socket
import sys

import pytest
import torch
import torch.distributed as dist

needs_loopback = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's interface")
LOCAL = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def leave():
    """End a rank that has passed, without tearing the interpreter down.

    FSDP keeps gloo's threads alive past `destroy_process_group`. On a busy machine one of them
    may free its last tensor during the teardown, which aborts the process, in plain PyTorch too
    (pytorch/pytorch#190489).
    """
    sys.stdout.flush()
    os._exit(0)


def _run_rank(rank, job, port):
    os.environ.update(LOCAL, MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    job()
    leave()


def on_two_ranks(job):
    torch.multiprocessing.spawn(_run_rank, (job, free_port()), nprocs=2)
