"""Faults during a source build of the small PyTorch. The kept store spares them a toolkit with CUDA's libraries."""

import shutil
import uuid

import pytest

from support import projects, real, stand_ins
from support.building import TOOL
from support.disks import ROOMY, assert_full_disk_was_named, small_disk

pytestmark = pytest.mark.toolchain


@pytest.fixture
def pair(source, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_BUILD_HOME", str(real.CACHE / "store"))
    torch = projects.small_torch(tmp_path / "torch", "scikit-build-core")
    (torch / "NOT-IN-THE-STORE.md").write_text(uuid.uuid4().hex)
    return ["--nccl", source, "--arch", "9.0", "--torch", torch, "--torch-env", "USE_CUDNN=0", "--cache", "none"]


def test_a_pair_that_did_not_fit_the_disk_is_installed_whole_the_next_time(pair, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        stand_ins.environment(disk.from_outside / "env")
        command = [*TOOL, *pair, "--python", disk.folder / "env"]
        for room in (20_000, 3_000_000):
            disk.leave_free(room)
            assert_full_disk_was_named(disk.run(*command), disk)
        disk.leave_free(ROOMY)
        done = disk.run(*command)
        assert (done.returncode, "Nothing failed" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.parametrize("name", ["g++", "my-compiler"])
def test_a_missing_c_compiler_is_found_out_before_nccl_is_compiled(cli, pair, tmp_path, name):
    (tmp_path / name).symlink_to(shutil.which("g++"))
    run = cli(*pair, "--cxx", tmp_path / name)
    assert (run.code, "needs a C compiler" in run.stderr, "\nnccl: " in run.stderr) == (3, True, False), run.stderr


def test_pytorch_resumes_with_fewer_jobs_after_a_compiler_is_killed(cli, pair, tmp_path):
    (tmp_path / "killer").write_text("kill -KILL $$")
    (tmp_path / "g++").write_text(
        f'#!/bin/sh\ncase "$*" in *-c*driver.cpp) mkdir {tmp_path}/once && set -- -wrapper sh,{tmp_path}/killer "$@"\n'
        'esac\nexec g++ "$@"\n'
    )
    (tmp_path / "g++").chmod(0o755)
    (tmp_path / "gcc").symlink_to(shutil.which("gcc"))
    run = cli(*pair, "--cxx", tmp_path / "g++", "--jobs", "2", "--until", "torch")
    assert (run.code, "Resuming with --jobs 1" in run.stderr.partition("\ntorch: ")[2]) == (0, True), run.stderr
