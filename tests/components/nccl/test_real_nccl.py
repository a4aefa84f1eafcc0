"""Real NCCL 2.29.7 with few collectives, and the small PyTorch of tests/projects built against it.

The store is kept between runs for its toolkit, and so is the compile cache. Its finished builds are deleted first.
"""

import difflib
import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import tomli
from packaging.requirements import Requirement

from nccl_build import api
from nccl_build.binary.elf import read_dynamic
from nccl_build.machine.python import inspect_python
from support import projects, real
from support.building import missed

pytestmark = [pytest.mark.toolchain, pytest.mark.xdist_group("kept-store")]

STORE = real.CACHE / "store"
NCCL = real.FEW_COLLECTIVES
REPOSITORY = Path(__file__).parents[3]


@pytest.fixture(scope="module", autouse=True)
def without_earlier_results():
    for pattern in ("builds", "venvs", "work/torch-*"):
        for folder in STORE.glob(pattern):
            shutil.rmtree(folder)


@pytest.fixture
def build(cli, monkeypatch):
    monkeypatch.setenv("NCCL_BUILD_HOME", str(STORE))

    def run(*options, code=0):
        done = cli(*options, "--json")
        assert done.code == code, done.stderr + done.stdout
        return done.json

    return run


def statuses(result):
    return {check["name"]: check["status"] for check in result["checks"]}


def test_every_kernel_has_sm_90_and_other_builds_can_find_the_library(build, cli, tmp_path):
    result = build(*NCCL, "--torch", "none")
    assert "fail" not in statuses(result).values()
    (target,) = cli("scan", result["nccl"]["library"], "--arch", "9.0", "--json").json["files"][0]["targets"]
    assert (target["coverage"], target["missing_kernels"]) == ("sass", [])

    (tmp_path / "main.cc").write_text("#include <nccl.h>\nint main() { int v; ncclGetVersion(&v); return v != 22907; }")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(user CXX)\nfind_package(NCCL 2.29.7 EXACT REQUIRED)\n"
        "add_executable(main main.cc)\ntarget_link_libraries(main NCCL::nccl)\ninclude_directories($ENV{CUDA_INC})"
    )
    exports = cli("env", "--recipe", result["lock_file"]).stdout
    script = """cmake -B b && cmake --build b && b/main
    c++ main.cc -I"$CUDA_INC" $(pkgconf-pypi --cflags --libs nccl) && ./a.out"""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", exports + script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)


@pytest.mark.long
def test_only_a_unit_without_kernels_has_a_light_host_pass(build):
    shutil.rmtree(STORE / "builds", ignore_errors=True)
    log = Path(build(*NCCL, "--torch", "none", "--until", "nccl")["logs"], "nccl.log").read_text()
    assert "whole host pass" not in log
    units = Path(re.search(r"BUILDDIR=(\S+)", log)[1]).with_name("units")
    assert [(units / name).exists() for name in ("reduce_prod_f32.cu", "sendrecv.cu")] == [True, False]


@pytest.mark.long
def test_a_patch_recompiles_only_the_host_and_device_files_that_it_touches(build, cli, tmp_path):
    build(*NCCL, "--torch", "none", "--until", "nccl")
    source = api.plan(nccl="2.29.7", arch="9.0", torch="none").nccl.source.folder
    with (tmp_path / "diff").open("w") as diff:
        for index, name in enumerate(("src/bootstrap.cc", "src/device/onerank.cu")):
            lines = (source / name).read_text().splitlines(keepends=True)
            patched = [*lines, f'char patched{index}[] = "patched into {name}"; // {uuid.uuid4()}\n']
            diff.writelines(difflib.unified_diff(lines, patched, f"a/{name}", f"b/{name}"))
    patch, stats = ("--patch", tmp_path / "diff"), {"CCACHE_STATSLOG": tmp_path / "stats"}
    run = cli(*NCCL, "--torch", "none", "--until", "nccl", *patch, "--json", env=stats)
    assert run.code == 0, run.stderr
    assert missed(tmp_path / "stats") == ["bootstrap.cc", "onerank.cu"]
    assert Path(run.json["nccl"]["library"]).read_bytes().count(b"patched into src/") == 2


@pytest.mark.parametrize("era", [pytest.param("setuptools", marks=pytest.mark.long), "scikit-build-core"])
def test_pytorch_is_built_against_it_and_then_against_another(build, tmp_path, era):
    torch = ("--torch", projects.small_torch(tmp_path / "pytorch", era), *projects.WITHOUT_DOWNLOADS)
    jobs = os.cpu_count() + 1  # More than the memory-heavy files may have.
    result = build(*NCCL, *torch, "--jobs", jobs, "--out", tmp_path / "out")
    assert re.search(r"--target \S+/flash_attn/fill.cu.o$", Path(result["logs"], "torch.earlier.log").read_text(), re.M)
    assert (result["compiled_version"], result["loaded_version"]) == ("2.29.7", "2.29.7")
    assert statuses(result)["torch-kernels"] == "pass"
    assert not (tmp_path / "pytorch/build").exists()
    locked = tomli.loads((tmp_path / "out/nccl-build.lock").read_text())["locked"]["packages"]
    assert {"cmake", "ninja", "setuptools"} <= locked.keys()

    environment = inspect_python(result["python"])
    requires = {one.name: one for one in map(Requirement, environment.distribution("torch").requires)}
    ours = environment.distribution("nvidia-nccl-cu13").version
    assert (str(requires["nvidia-nccl-cu13"].specifier), "+funcs.nccl2.29.7" in ours) == (f"=={ours}", True)
    assert (requires["cuda-toolkit"].extras, "typing-extensions" in requires) == ({"cudart"}, True)
    run_path = read_dynamic(environment.site_packages / "torch/lib/libtorch_cuda.so").rpath
    assert run_path == ("$ORIGIN/../../nvidia/nccl/lib", "$ORIGIN/../../nvidia/cu13/lib", "$ORIGIN")

    library = environment.site_packages / "nvidia/nccl/lib/libnccl.so.2"
    library.write_bytes(b"overwritten")
    assert statuses(build(*NCCL, *torch))["record"] == "pass"

    other = build("--nccl", "2.28.3", "--prebuilt", "--arch", "9.0", *torch, "--python", result["python"])
    assert (other["compiled_version"], other["loaded_version"]) == ("2.28.3", "2.28.3")
    logs = "".join(log.read_text() for log in Path(other["logs"]).glob("torch*.log"))
    assert ("nccl.cpp.o" in logs, "fill.cu.o" in logs) == (True, False)

    # A cache that survived would keep 9.0 alone, and the check after configure would stop this build.
    retargeted = build("--nccl", "2.28.3", "--prebuilt", "--arch", "8.0;9.0", *torch, "--until", "configure")
    assert retargeted["status"] == "stopped"


@pytest.mark.long
def test_a_configure_that_picks_another_nccl_stops_the_build(build, tmp_path):
    checkout = projects.small_torch(tmp_path / "pytorch", "scikit-build-core")
    decoy = real.nccl_library("2.28.3").parent.parent / "include"
    finder = checkout / "FindNCCL.cmake"
    finder.write_text(f'set(NCCL_INCLUDE_DIRS {decoy} CACHE PATH "")\n{finder.read_text()}')
    error = build(*NCCL, "--torch", checkout, *projects.WITHOUT_DOWNLOADS, code=3)["error"]
    assert f"NCCL_INCLUDE_DIRS is {decoy}" in error["message"]


@pytest.mark.long
def test_a_static_editable_build(build, cli, tmp_path):
    checkout = projects.small_torch(tmp_path / "pytorch", "scikit-build-core")
    editable = (*NCCL, "--torch", checkout, *projects.WITHOUT_DOWNLOADS, "--static", "--editable")
    build(*editable, "--until", "torch")
    kept = build("store", "prune", "--older-than", "0", "--dry-run")["kept"]
    assert [item for item in kept if "/work/torch-" in item["path"] and item["reason"].startswith("needed by")]
    python = build(*editable)["python"]
    found = cli("which", "--python", python, "--json").json
    assert (found["linkage"], found["loaded_version"]) == ("static", "2.29.7")
    dynamic = read_dynamic(inspect_python(python).site_packages / "torch/lib/libtorch_cuda.so")
    run_path = dynamic.rpath + dynamic.runpath
    assert run_path[0].endswith("/nccl/lib")
    assert [library for folder in run_path for library in Path(folder).glob("libcudart.so.*")]
    (checkout / "torch/cuda/__init__.py").write_text("edited = True\n")
    assert subprocess.check_output([python, "-c", "import torch; print(torch.cuda.edited)"]) == b"True\n"


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_the_tool_works_when_installed_from_a_wheel_and_from_git(build, tmp_path, route):
    """A wheel made from the sdist, and a clone, must each carry the recipes, patches and workers."""
    clone = tmp_path / "clone"
    shutil.copytree(REPOSITORY, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    if route == "git":
        projects.committed(clone)
        origin = f"git+{clone.as_uri()}"
    else:
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone], check=True)
        origin = next(tmp_path.glob("dist/*.whl"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "tool"], check=True)
    real.pip("--python", tmp_path / "tool", "install", "--no-compile", origin)
    small = ("--nccl", projects.small_nccl(tmp_path / "nccl"), "--arch", "9.0", "--torch", "none")
    done = subprocess.run([tmp_path / "tool/bin/nccl-build", *small], cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "clear-stale-cuda-error: applied" in done.stderr
    assert "Nothing failed" in done.stdout
