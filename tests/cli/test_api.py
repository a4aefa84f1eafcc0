import re
from pathlib import Path

import pytest

from nccl_build import api


def test_a_store_that_cannot_be_made_raises_our_own_error(store_home):
    plan = api.plan(nccl="2.29.7", arch="9.0", torch="none", prebuilt=True)
    store_home.touch()
    with pytest.raises(api.NcclBuildError, match=str(store_home)):
        api.build(plan)


@pytest.mark.toolchain
def test_the_example_in_the_docs_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/api.md").read_text(), re.DOTALL)[1])
    assert "SASS for 9.0 covers" in capsys.readouterr().out
