import resource

import pytest

from atb_py.kernels.cpu import limits


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}),
        ("0::/out/of/sight", {"memory.max": "5000"}),
        ("5:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "5000", "memory/memory.limit_in_bytes": "9" * 19}),
    ],
)
def test_the_lowest_limit_of_a_cgroup_counts(tmp_path, monkeypatch, listing, files):
    for name, content in (files | {"cgroup": listing, "statm": "0 0 0 0 0 0 0"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    assert limits.memory_size() == 5000


@pytest.mark.parametrize(("kind", "field"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")])
def test_what_is_left_of_a_resource_limit_counts(kind, field):
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) << 10 for line in status if line.startswith(field))
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (used + (256 << 20), before[1]))
    try:
        assert limits.memory_size() == pytest.approx(256 << 20, rel=0.1)
    finally:
        resource.setrlimit(kind, before)
