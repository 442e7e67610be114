"""The host's free memory, under each kind of control group."""

import pytest

from fastai_ckpt.backends import host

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
