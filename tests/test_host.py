"""The host's free memory, under each kind of control group."""

import pytest
import torch

from fastai_ckpt.backends import host
from fastai_ckpt.backends.instruments import Ledger

GROUPS = {
    "version 2": ("0::/slurm/job_7/step_0", "", "memory.max", "memory.current", "", "max"),
    "version 1": (
        "5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0",
        *("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", str(2**63 - 4096)),
    ),
}


@pytest.mark.parametrize("limited", ["slurm/job_7/step_0", "slurm/job_7", "."])
@pytest.mark.parametrize("kind", GROUPS)
def test_a_limit_on_any_group_above_counts_and_page_cache_is_free(
    kind, limited, tmp_path, monkeypatch
):
    membership, controller, limit, usage, prefix, unlimited = GROUPS[kind]
    (tmp_path / "cgroup").write_text(membership + "\n")
    for group in ("slurm/job_7/step_0", "slurm/job_7", "slurm", "."):
        (folder := tmp_path / controller / group).mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text("9000\n" if group == limited else unlimited)
        (folder / usage).write_text("8000\n")
        cache = f"{prefix}active_file 1000\n{prefix}inactive_file 2000\n"
        (folder / "memory.stat").write_text(f"anon 5000\n{cache}")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host.sys, "platform", "linux")
    assert (host.host_total(), host.host_free()) == (9000, 4000)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "max", "memory.high": 9000, "memory.current": 5000}),
        (
            "4:cpu,memory:/hidden",
            {
                "memory/memory.usage_in_bytes": 5000,
                "memory/memory.stat": "rss 5000\nhierarchical_memory_limit 9000",
            },
        ),
    ],
    ids=["throttled", "under a hidden parent"],
)
def test_other_limits_count_too(membership, files, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host.sys, "platform", "linux")
    assert (host.host_total(), host.host_free()) == (9000, 4000)


def test_rounding_wastes_little_of_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(host, "pinned", pinned := Ledger())
    monkeypatch.setattr(host, "_wasted", Ledger())
    monkeypatch.setattr(host, "_pin", lambda nbytes: torch.empty(nbytes, dtype=torch.uint8))
    monkeypatch.setattr(host, "host_free", lambda: 100_000 - pinned.bytes)
    tensors = [host.host_bytes(1025) for _ in range(80)]
    assert 0 < pinned.bytes / 2 < 10_100 and len(tensors) == 80
