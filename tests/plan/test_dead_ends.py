"""The plan never leads to hours of work that end in "no kernel image", or in a header that cannot compile."""

import platform

import pytest

from nccl_build import api
from support import projects, real

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="The wheels of other CPUs have other GPUs.")

PREBUILT = ("plan", "--prebuilt", "--json")


@pytest.mark.parametrize(
    ("nccl", "torch", "arch", "taken"),
    [
        ("2.28.9", "2.11.0", "9.0", "2.11.0"),
        ("2.28.9", "2.11.0", "7.0", "2.11.0+cu126"),
        ("2.27.5", "2.10.0", "6.1", "2.10.0+cu126"),
    ],
)
def test_the_variant_with_code_for_the_targets_is_taken(cli, nccl, torch, arch, taken):
    for flag in (f"--torch=wheel:{torch}", f"--for-torch={torch}"):
        plan = cli(*PREBUILT, "--nccl", nccl, "--arch", arch, flag).json
        assert plan["torch"]["version"] == taken
        assert any(f"{taken} is taken" in warning for warning in plan["warnings"]) == (taken != torch)


@pytest.mark.parametrize("flag", ["--torch wheel:", "--for-torch "])
@pytest.mark.parametrize(
    ("named", "arch", "works"), [("2.11.0+cu128", "7.0", "2.11.0+cu126"), ("2.11.0+cu126", "12.0", "2.11.0,")]
)
def test_a_named_variant_without_that_code_is_refused_with_one_that_works(cli, flag, named, arch, works):
    run = cli(*PREBUILT, "--nccl", "2.28.9", "--arch", arch, *f"{flag}{named}".split())
    assert (run.code, f"has no code for {arch}" in run.stderr, f"Use {flag}{works}" in run.stderr) == (3, True, True)


@pytest.mark.parametrize("flag", ["--torch=wheel:", "--for-torch="])
@pytest.mark.parametrize(("named", "taken"), [("2.14", "2.14.0"), ("2.12+cu126", "2.12.0+cu126")])
def test_a_version_of_two_parts_is_the_first_release_of_its_series(cli, flag, named, taken):
    assert cli(*PREBUILT, "--nccl=2.30.7", "--arch=9.0", flag + named).json["torch"]["version"] == taken


@pytest.mark.parametrize(
    ("named", "arch", "is_refused"),
    [
        ("2.15.0+cu126", "12.0", True),
        ("nightly+cu126", "12.0", True),
        ("nightly+cu134", "7.0", True),
        ("2.15.0+cu128", "12.1", False),
        ("nightly", "9.0", False),
    ],
)
def test_a_variant_that_the_catalog_lacks_is_judged_by_its_cuda(cli, named, arch, is_refused):
    run = cli("plan", "--prebuilt", "--nccl=2.30.7", "--arch", arch, f"--torch=wheel:{named}")
    assert (run.code, f"has no code for {arch}" in run.stderr) == (3 if is_refused else 0, is_refused)
    assert (f"The catalog lacks torch {named}" in run.stdout) != is_refused


def test_the_variant_has_a_cuda_that_the_nccl_is_available_for(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    plan = api.plan(nccl="2.27.5", prebuilt=True, arch="9.0", torch="wheel:2.9.1")
    assert plan.package("torch").version.local == "cu128"


def test_a_wheel_that_the_driver_cannot_run_is_refused_with_one_that_it_can(cli, stand_in_gpus):
    machine, options = stand_in_gpus("RTX 5090:120", driver="570.86.10:12080"), ("plan", "--nccl=2.29.7")
    run = cli(*options, "--torch=wheel:2.12.1", env=machine)
    assert (run.code, "Use --torch wheel:2.11.0+cu128," in run.stderr) == (3, True)
    assert cli(*options, "--torch=wheel:2.11.0+cu128", env=machine).code == 0


def test_a_wheel_without_cuda_is_never_planned(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    plan = api.plan(nccl="2.28.9", prebuilt=True, arch="9.0", torch="wheel:2.10.0")
    assert plan.package("torch").version.local == "cu130"


@pytest.mark.toolchain
def test_an_installed_torch_without_that_code_is_refused(cli):
    options = (*PREBUILT, "--nccl", "2.30.7", "--torch", "installed", "--python", real.torch_python(), "--arch")
    run = cli(*options, "7.0")
    assert (run.code, "has no code for 7.0" in run.stderr, "wheel:2.14.1+cu126" in run.stderr) == (3, True, True)
    assert cli(*options, "8.9").code == 0


def test_what_is_known_not_to_compile_is_refused(cli):
    options = ("plan", "--torch", "2.14.1", "--arch", "6.1", "--nccl")
    run = cli(*options, "2.30.7")
    assert (run.code, "Use NCCL 2.29.3" in run.stderr) == (3, True)
    assert cli(*options, "2.29.3").code == 0


@pytest.mark.parametrize(
    ("nccl", "torch", "code", "verdict"),
    [
        ("2.30.7", "main", 3, "does not"),
        ("2.30.7", "nightly", 3, "does not"),
        ("2.30.7", "release/2.9", 0, "may not"),
        ("master", "2.14.1", 0, "may not"),
    ],
)
def test_a_branch_whose_version_is_not_known_yet_is_refused_or_warned_of(cli, nccl, torch, code, verdict):
    run = cli("plan", "--offline", "--arch=6.1", "--nccl", nccl, "--torch", torch)
    assert (run.code, f"{verdict} compile against" in run.stdout + run.stderr) == (code, True)


def test_a_pytorch_that_alone_needs_targets_is_named(cli):
    prebuilt, compiled = (cli("plan", "--nccl=2.29.7", *more) for more in (["--prebuilt"], []))
    assert [(run.code, "--torch wheel" in run.stderr) for run in (prebuilt, compiled)] == [(3, True), (3, False)]


def test_nvidias_wheel_needs_no_gpu_and_has_one_key(cli, stand_in_gpus):
    options = (*PREBUILT, "--nccl", "2.29.7", "--torch", "none")
    plans = [cli(*options), cli(*options, "--arch", "8.0"), cli(*options, env=stand_in_gpus("H100:90"))]
    assert len({plan.json["key"] for plan in plans}) == 1
    assert cli(*options, "--nccl", "2.26").json["nccl"]["version"] == "2.26.5"


def test_a_checkout_gets_the_nccl_that_it_pins(cli, tmp_path):
    checkout = projects.small_torch(tmp_path / "pytorch", "setuptools")
    (checkout / ".ci/docker/ci_commit_pins").mkdir(parents=True)
    (checkout / ".ci/docker/ci_commit_pins/nccl.txt").write_text("v2.29.3-1\n")
    pinned, other = (
        cli("plan", "--arch", "9.0", "--json", *more, cwd=checkout).json for more in ([], ["--nccl", "2.29.7"])
    )
    assert pinned["nccl"]["version"] == "2.29.3"
    assert ["pins NCCL 2.29.3" in " ".join(plan["warnings"]) for plan in (pinned, other)] == [False, True]


def test_the_plan_says_where_a_diff_needs_fuzz(cli, tmp_path):
    source, diff = projects.small_nccl(tmp_path / "nccl"), tmp_path / "fix.diff"
    (source / "notes").write_text("new\nb\nc\nd\ne\nf\ng\n")
    diff.write_text("--- a/notes\n+++ b/notes\n@@ -1,7 +1,7 @@\n a\n b\n c\n-d\n+D\n e\n f\n g\n")
    run = cli("plan", "--nccl", source, "--patch", diff, "--arch=9.0", "--torch=none")
    assert "applies only with fuzz, at notes:1." in run.stdout


def test_inherited_variables_are_offered_or_named(cli):
    run = cli("plan", "--nccl", "2.29.7", env={"TORCH_CUDA_ARCH_LIST": "8.0 9.0"})
    assert (run.code, "add --arch '8.0;9.0'" in run.stderr) == (3, True)
    shown = cli(
        "plan", "--nccl", "2.29.7", "--arch", "9.0", "--torch-env", "USE_MPI=0", env={"USE_CUDNN": "0", "USE_MPI": "1"}
    )
    assert "ignores the inherited USE_CUDNN. " in shown.stdout


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("biuld", "build"),
        ("plan --nccl 2.29.7 --torch instaled", "installed"),
        ("plan --nccl 2.29.7 --torch 2.12.1+cu126", "wheel:2.12.1+cu126"),
        ("plan --nccl 2.29.7 --torch wheel-2.12.1", "wheel:2.12.1"),
        ("plan --nccl 1864", "pr:1864"),
        ("plan --nccl #1864", "pr:1864"),
        ("plan --nccl github.com/NVIDIA/nccl/pull/1864", "pr:1864"),
        ("plan --nccl 2.29.7 --torch 165432", "pr:165432"),
        ("plan --nccl 2.29.7 --until fetsh", "fetch"),
    ],
)
def test_a_typo_gets_a_suggestion(cli, tmp_path, words, meant):
    run = cli(*words.split(), "--mirror", tmp_path, "--arch", "9.0")
    assert (run.code, f"Did you mean {meant}?" in run.stderr) == (2, True)


@pytest.mark.parametrize(("nccl", "arch", "lines"), [("2.28.3", "9.0", 3), ("2.28.3", "10.0", 0), ("2.29.7", "9.0", 0)])
def test_defences_are_shown_only_where_the_failure_can_happen(nccl, arch, lines):
    assert len(api.plan(nccl=nccl, arch=arch, torch="none", cuda="13.0").defences) == lines


def test_a_release_that_the_catalog_lacks_gets_one_statement(tmp_path):
    (warning,) = api.plan(nccl="2.28.4", arch="9.0", torch="none", mirror=tmp_path, nccl_commit="a" * 40).warnings
    assert warning.startswith("The catalog lacks NCCL 2.28.4, so it is not pinned. It probably has")
