"""Pull requests and commits, as a source and as a patch on a release."""

import tempfile
from pathlib import Path

import pytest

from nccl_build.sources.backports import fetch_patches
from nccl_build.sources.patches import patch_hash, patch_locator, read_patch
from nccl_build.sources.patching import patched_tree
from nccl_build.sources.source import SourceRequest
from nccl_build.store.entries import Store
from nccl_build.store.layout import StoreLayout
from nccl_build.util.errors import SourceError
from nccl_build.util.files import remove
from support import projects

ADDRESS = "https://github.com/NVIDIA/nccl"


def commit_file(source, name):
    (source / name).write_text(f"{name}\n")
    return projects.committed(source)


@pytest.fixture
def head(source):
    """Pull request 7 adds `one` and `two`. main has had other commits before it began and since."""
    projects.committed(source, "v2.28.3-1")
    commit_file(source, "before")
    projects.git(source, "checkout", "--quiet", "--detach")
    commit_file(source, "one")
    head = commit_file(source, "two")
    projects.git(source, "update-ref", "refs/pull/7/head", head)
    projects.git(source, "checkout", "--quiet", "main")
    commit_file(source, "since")
    return head


@pytest.fixture
def backport(fetch, tree, head, tmp_path, store_home, task):
    """Return the patch that a name means, and the files that it adds to the release."""

    def run(name, offline=False):
        network, layout = {"mirror": str(tmp_path / "mirror"), "offline": offline}, StoreLayout(store_home)
        release = fetch(nccl_tree=tree, **network)
        patch = read_patch(name, release, SourceRequest(name=name, **network), layout)
        fetch_patches([patch], Store(layout), task, **network)
        files = patched_tree(release, [patch], Path(tempfile.mkdtemp(dir=tmp_path)), task.progress)
        return patch, sorted(files.keys() - release.files().keys())

    return run


@pytest.mark.parametrize("name", ["pr:7", "pull/7/head", f"{ADDRESS}/pull/7/files/#diff-1"])
def test_a_pull_request_is_a_source_and_a_patch(fetch, backport, head, tmp_path, name):
    options = {"mirror": str(tmp_path / "mirror")}
    fetched = fetch(nccl=name, **options)
    assert fetched.commit == fetch(nccl=fetched.locator, offline=True, **options).commit == head
    assert backport(name)[1] == ["one", "two"]


def test_a_merged_pull_request_still_gives_only_its_own_changes(backport, source, head):
    projects.git(source, "merge", "--quiet", "--no-edit", head)
    assert backport("pr:7")[1] == ["one", "two"]


def test_a_pull_request_that_was_merged_without_a_trace_is_refused(backport, source, head):
    projects.git(source, "reset", "--quiet", "--hard", head)
    with pytest.raises(SourceError, match="Cannot tell which changes"):
        backport("pr:7")


def test_a_commit_gives_its_own_change(backport, source, head):
    assert backport(head)[1] == backport(f"{ADDRESS}/pull/7/commits/{head}")[1] == ["two"]
    assert backport(projects.git(source, "rev-parse", "--short", "main"))[1] == ["since"]
    with pytest.raises(SourceError, match="no single commit"):
        backport("abcdef1")


def test_a_lock_file_keeps_a_pull_request_that_moves_and_the_store_serves_offline(backport, source, head):
    with pytest.raises(SourceError, match="--offline forbids"):
        backport("pr:7", offline=True)
    first, _ = backport("pr:7")
    projects.git(source, "checkout", "--quiet", head)
    projects.git(source, "update-ref", "refs/pull/7/head", commit_file(source, "three"))
    projects.git(source, "checkout", "--quiet", "main")
    next(first.path.iterdir()).write_text("damaged")
    replayed, added = backport(patch_locator(first))
    assert (patch_hash(replayed), added) == (patch_hash(first), ["one", "two"])
    moved, added = backport("pr:7")
    assert (patch_hash(moved) == patch_hash(first), added) == (False, ["one", "three", "two"])
    remove(source)
    assert backport("pr:7", offline=True) == (moved, added)
