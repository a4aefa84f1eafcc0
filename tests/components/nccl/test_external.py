"""`--nccl` with an NCCL that was built elsewhere."""

from pathlib import Path

import pytest
from packaging.version import Version

from nccl_build.catalog.torch import official_wheel
from nccl_build.store.records import build_record_of
from nccl_build.util.files import sha256_of
from support import real, stand_ins

STORE_IT = ("--torch", "none", "--until", "nccl", "--json")


@pytest.fixture
def prefix(tmp_path):
    """A prefix that NCCL shares with another library, as in /usr/local."""
    folder = tmp_path / "vendor's nccl"
    stand_ins.nccl(folder / "lib64/libnccl.so.2.31.2", "2.31.2")
    (folder / "lib64/libnccl.so.2").symlink_to("libnccl.so.2.31.2")
    (folder / "include").mkdir()
    for name in ("include/nccl.h", "include/other.h", "lib64/libother.so"):
        (folder / name).write_text(name)
    return folder


def test_a_prefix_its_library_and_its_wheel_give_the_same_files(cli, prefix):
    first = cli("--nccl", prefix, *STORE_IT).json
    stored = Path(first["nccl"]["prefix"])
    assert sorted(path.name for path in stored.glob("include/*")) == ["nccl.h"]
    assert not list(stored.rglob("libother.so"))
    record = build_record_of(stored / "lib/libnccl.so.2")
    assert (str(record.version), record.library_sha256) == ("2.31.2", sha256_of(prefix / "lib64/libnccl.so.2"))
    assert cli("plan", "--nccl", prefix / "lib64/libnccl.so.2", *STORE_IT).json["key"] == first["key"]
    from_wheel = cli("--nccl", first["wheels"][0], *STORE_IT).json
    assert sha256_of(Path(from_wheel["nccl"]["library"])) == record.library_sha256

    stand_ins.nccl(prefix / "lib64/libnccl.so.2.31.2", "2.31.2", source="int edited;")
    assert cli("plan", "--nccl", prefix, *STORE_IT).json["key"] != first["key"]
    assert cli("plan", "--recipe", first["lock_file"]).code == 4


def test_it_is_swapped_in_and_labelled_for_a_torch(cli, prefix, tmp_path):
    env = stand_ins.environment(tmp_path / "env", stand_ins.torch_wheel(tmp_path), stand_ins.stock_nccl_wheel(tmp_path))
    assert cli("--nccl", prefix, "--torch", "installed", "--python", env, "--until", "install").code == 0
    assert stand_ins.loaded_version(env) == 23102
    assert "This NCCL lacks" in cli("--nccl", prefix, "--for-torch", "2.11.0").stderr
    needed = official_wheel(Version("2.11.0")).nccl_functions.values()
    stand_ins.nccl(prefix / "lib64/libnccl.so.2.31.2", "2.31.2", functions=set(needed) - {"ncclGetVersion"})
    (wheel,) = cli("--nccl", prefix, "--for-torch", "2.11.0", "--until", "nccl", "--json").json["wheels"]
    assert Path(wheel).name.startswith("nvidia_nccl_cu13-2.28.9+nccl2.31.2.")


def test_a_library_without_headers_is_checked_as_far_as_it_can_be(cli, prefix):
    (prefix / "include/nccl.h").unlink()
    assert cli("verify", "--nccl-prefix", prefix, "--arch", "9.0").code == 2
    stored = cli("--nccl", prefix, *STORE_IT).json["nccl"]["prefix"]
    checks = cli("verify", "--nccl-prefix", stored, "--arch", "9.0", "--no-gpu", "--offline", "--json").json["checks"]
    status = {check["name"]: check["status"] for check in checks}
    assert (status["identity"], status["record"], status["symbols"]) == ("pass", "pass", "skip")


def test_what_cannot_serve_is_refused_with_its_cause(cli, prefix, tmp_path, store_home):
    def refusal(*arguments):
        run = cli("--nccl", *arguments, "--mirror", tmp_path)
        return run.code, run.stderr

    (tmp_path / "cut.whl").write_bytes(stand_ins.stock_nccl_wheel(tmp_path).read_bytes()[:-40])
    stand_ins.shared_library(tmp_path / "libother.so", "int other;")
    (prefix / "include/nccl.h").write_text("#define NCCL_MAJOR 2\n#define NCCL_MINOR 28\n#define NCCL_PATCH 3\n")
    assert "the nccl.h beside it is of 2.28.3" in refusal(prefix, "--torch", "none")[1]
    (prefix / "include/nccl.h").unlink()
    for arguments, code, said in [
        (("cut.whl",), 2, "cut short or corrupt"),
        ((stand_ins.wheel(tmp_path, "other", "1", {}),), 2, "has no lib/libnccl.so.2"),
        (("libother.so",), 2, "is not NCCL"),
        ((prefix, "--torch", "none", "--funcs", "SendRecv"), 2, "is built already"),
        ((prefix, "--torch", "wheel:2.10.0+cu128"), 3, "Use --torch wheel:2.10.0+cu130"),
        ((prefix, "--torch", "2.14.1", "--arch", "9.0"), 3, "has no nccl.h"),
    ]:
        found, text = refusal(*arguments)
        assert (found, said in text) == (code, True), text
    assert not store_home.exists()


def test_torch_must_have_its_cuda(cli, prefix):
    options = ("plan", "--offline", "--nccl", prefix, "--torch")
    assert cli(*options, "wheel:2.10.0", "--json").json["torch"]["version"] == "2.10.0+cu130"
    assert "is for CUDA 13" in cli(*options, "2.6.0", "--arch", "9.0").stderr


@pytest.mark.toolchain
def test_one_without_code_for_the_targets_is_refused(cli):
    options = ("plan", "--nccl", real.nccl_library("2.28.3").parents[1], "--torch", "none", "--arch")
    assert cli(*options, "9.0").code == 0
    assert "has no code for 7.0" in cli(*options, "7.0").stderr
