import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from accel.cli import main, parser

COMMANDS = [
    *("", "generate", "compile", "tune", "export", "bench", "profile"),
    *("doctor", "cache", "cache list", "cache prune"),
]
DOCS = "".join(page.read_text("utf-8") for page in Path(__file__).parents[2].glob("docs/*.md"))


@pytest.fixture(params=COMMANDS)
def help_text(request, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*request.param.split(), "--help"])
    return capsys.readouterr().out


def test_help_has_examples_that_parse(help_text):
    examples = help_text.partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert callable(parser().parse_args(shlex.split(example)[1:]).run)


def test_every_flag_is_documented(help_text):
    flags = set(re.findall(r"--[a-z-]+", help_text)) - {"--help"}
    assert {flag for flag in flags if flag not in DOCS} == set()


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("accel")]
    log = subprocess.run([*command, "generate", "-h"], capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in log.stderr.splitlines()}
    assert "accel.cli" in imported
    assert not imported & {"torch", "diffusers", "transformers", "tvm", "numpy", "PIL"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("generate model", "required: --out"),
        ("generate ./typo --prompt fox", "no language model was found at ./typo"),
        ("compile model --size 512", "expected WIDTHxHEIGHT"),
        ("compile model --size 500x512", "multiple of 8, such as 504"),
        ("compile model --steps 0", "at least 1"),
        ("compile model --option dump", "expected KEY=VALUE"),
        ("bench model --sweep speed=1,2", "as in batch=1,4"),
        ("bench model --sweep size=512", "expected WIDTHxHEIGHT"),
        ("bench model --backend tvm:fp32", "expected KEY=VALUE"),
        ("cache prune --max-size lots", "such as 500M"),
    ],
)
def test_a_malformed_flag_says_what_was_expected(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
