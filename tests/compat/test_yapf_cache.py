"""The patch for yapf's grammar cache, which processes that start together can read half written."""

import pytest
from support import hide_packages_except, one_stack, run_python

FORMAT_A_CONFIG = "import mmveca, mmengine; print(mmengine.Config(dict(a=[1, 2])).pretty_text)"


@one_stack
@pytest.mark.parametrize("bytes_written", [0, 100])
def test_truncated_grammar_cache_is_rebuilt(tmp_path, bytes_written):
    env = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), **hide_packages_except()}
    run_python("-c", "import yapf", env=env)
    cache_files = list(tmp_path.rglob("*Grammar*.pickle"))
    assert cache_files
    for file in cache_files:
        file.write_bytes(file.read_bytes()[:bytes_written])

    assert "a = [" in run_python("-c", FORMAT_A_CONFIG, env=env)
    run_python("-c", "import yapf", env=env)  # The rebuilt cache also works without mmveca.
