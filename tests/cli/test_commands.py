"""The command line's help, `configs` and `doctor`, and the commands and links in the docs."""

import argparse
import re
import shlex
from importlib import import_module

import pytest
from support import REPOSITORY_ROOT, STANDALONE_TOOLS, run_command, run_python

import mmveca
from mmveca import cli, diagnostics
from mmveca.paths import config_path, list_shipped_configs


def list_heading_anchors(path):
    headings = re.findall("^#+ (.*)", path.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_help_imports_no_heavy_package():
    log = run_python("-X", "importtime", "-m", "mmveca", "train", "--help")
    assert "--max-iters" in log
    assert "--gpus" not in log  # mim passes that flag to any script whose help mentions it.
    assert not re.search(r"\| +(torch|mmengine|numpy)$", log, re.MULTILINE)


def test_help_describes_each_command_in_its_group_and_has_valid_examples():
    parser = cli.build_parser()
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", parser.format_help(), re.MULTILINE))
    for title, commands in cli.COMMAND_GROUPS.items():
        assert re.findall(r"^  (\w+) +[A-Z].*\.$", sections[title], re.MULTILINE) == list(commands)
    for example in sections["examples"].splitlines():
        program, *arguments = shlex.split(example)
        assert program == "mmveca"
        parser.parse_args(arguments)


def test_configs_describes_each_shipped_config_in_one_line():
    rows = [line.split(maxsplit=1) for line in run_command("configs").splitlines()]
    assert [row[0] for row in rows] == [path.name for path in list_shipped_configs()]
    for name, *description in rows:
        assert re.fullmatch(r"\w.+\.", "".join(description)), name
    assert run_command("configs", "veca_b_in1k") == config_path("veca_b_in1k.py") + "\n"


def test_dir_lists_the_public_names():
    assert {"Predictor", "VECA", "fit", "load_backbone", "config_path"} <= set(dir(mmveca))
    assert not {"Any", "import_module", "_plugin"} & set(dir(mmveca))
    for name in dir(mmveca):
        assert getattr(mmveca, name) is not None


def test_documented_commands_parse_and_name_existing_configs():
    pages = [REPOSITORY_ROOT / "README.md", *(REPOSITORY_ROOT / "docs").glob("**/*.md")]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", " ")
    commands = re.findall(r"^ {4}(?:python tools/(\w+)\.py|mmveca (\w+))(.*)$", text, re.MULTILINE)
    assert len(commands) > 30
    for script, command, argument_text in commands:
        arguments = shlex.split(argument_text, comments=True)
        if script:
            assert (REPOSITORY_ROOT / "tools" / f"{script}.py").exists()
        if script in STANDALONE_TOOLS:
            parser = argparse.ArgumentParser(script)
            import_module(script).add_arguments(parser)
            parser.parse_args(arguments)
        else:
            cli.build_parser().parse_args([script or command, *arguments])
    for name in re.findall(r"\b(?:\w+_)?(?:veca|dinov3|vit)_[stbl]_\w+\.py", text):
        config_path(name)


def test_documentation_links_resolve():
    for page in (*REPOSITORY_ROOT.glob("*.md"), *(REPOSITORY_ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                assert anchor in list_heading_anchors(path), f"{page.name}: {target}#{anchor}"


def test_doctor_runs_the_ops():
    output = run_command("doctor")
    assert len(re.findall(r"^ok +(forward pass|NMS|RoIAlign)", output, re.MULTILINE)) == 3
    assert "All checks passed" in output


def test_doctor_detects_an_op_with_wrong_results(monkeypatch, capsys):
    import mmcv._ext
    import torch

    monkeypatch.setattr(mmcv._ext, "nms", lambda boxes, *_, **__: torch.arange(len(boxes)))
    assert cli.main(["doctor"]) == 1
    assert "FAILED  NMS" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("versions", "expected_phrase"),
    [
        ({"mmcv": "2.2.0"}, "mmcv-lite==2.1.0"),
        ({"mmcv": "2.1.0", "mmcv-lite": "2.1.0"}, "pip uninstall -y mmcv mmcv-lite"),
        ({"mmcv-full": "1.7.2"}, "reject mmcv-full 1.7.2"),
        ({"torch": "2.1.2", "numpy": "2.0.1"}, "numpy<2"),
        ({"mmengine": "0.11.0rc1"}, "mmengine>=0.10.7,<0.11"),
        ({"mmcv-lite": "2.2.0", "mmdet": "3.3.0", "onedl-mmpretrain": "1.3.6"}, "reject"),
    ],
)
def test_version_conflict_is_reported_with_its_fix(versions, expected_phrase):
    (conflict,) = diagnostics.find_version_conflicts(versions)
    assert expected_phrase in conflict


def test_onedl_forks_accept_mmcv_2_2():
    forks = {"onedl-mmengine": "0.10.12", "onedl-mmsegmentation": "1.4.2", "mmcv-lite": "2.2.0"}
    assert diagnostics.find_version_conflicts(forks) == []


def test_missing_libgl_suggests_headless_opencv():
    error = ImportError("libGL.so.1: cannot open shared object file")
    assert "headless" in diagnostics.suggest_fix(error)
