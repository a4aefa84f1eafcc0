import pytest
from markdown_it import MarkdownIt

from nccl_build.cli import github

REPORT = {
    "status": "fail",
    "nccl": {"version": "2.29.7"},
    "checks": [{"name": "kernels", "status": "fail", "detail": "a | <b>*c*</b> [d](e)\n# https://u:pw@host/"}],
}


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    return tmp_path / "summary.md"


def test_elsewhere_nothing_is_written(summary, capsys):
    with github.folded("Build"):
        github.annotate("error", "no")
    github.write_summary(REPORT)
    assert capsys.readouterr() == ("", "")
    assert not summary.exists()


def test_text_cannot_become_a_second_command_and_a_failure_closes_its_fold(monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    with pytest.raises(KeyError), github.folded("100%\n::error::x"):
        raise KeyError
    github.annotate("warning", "a\r\nTOKEN=hunter2")
    expected = "::group::100%25%0A::error::x\n::endgroup::\n::warning::a%0D%0ATOKEN=***\n"
    assert capsys.readouterr() == ("", expected)


def test_the_summary_renders_text_as_text(summary, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    github.write_summary(REPORT)
    github.write_summary({"status": "error", "error": {"message": "No `GPU`.", "hint": "--arch 9.0"}})
    html = MarkdownIt().enable("table").render(summary.read_text())
    assert "<h3>NCCL 2.29.7: fail</h3>" in html
    assert "<td>a | &lt;b&gt;*c*&lt;/b&gt; [d](e)<br># https://***@host/</td>" in html
    assert "<p>No `GPU`.</p>\n<p>Next: --arch 9.0</p>" in html


def test_text_in_a_message_cannot_start_a_command(cli, tmp_path):
    (tmp_path / "nccl-build.toml").write_text('cuda = "x\\n  ::warning::y ##[warning]z"')
    run = cli("plan", "--nccl", "2.29.7", "--arch", "9.0", "--json", env={"GITHUB_ACTIONS": "true"})
    assert "::warning::y ##[warning]z" in run.json["error"]["message"]
    commands = [line for line in (run.stdout + run.stderr).splitlines() if line.strip()[:2] == "::" or "##[" in line]
    assert [line[:9] for line in commands] == ["::error::"]
