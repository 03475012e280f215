"""docs/flags.md says what --help says. `python -m tests.test_flag_reference` writes its tables anew."""

import contextlib
import io
import os
import re
from unittest import mock

from fev4b_vllm import cli
from tests.support.server import ROOT

PAGE = ROOT / "docs/flags.md"
COMMANDS = ("serve", "check", "batch", "eval", "compare")


def help_groups(command):
    """Each group's title, and its flags as rows of a table."""
    text = io.StringIO()
    plain_and_wide = mock.patch.dict(os.environ, COLUMNS="1000", NO_COLOR="1")
    with plain_and_wide, contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    for block in text.getvalue().split("\n\n"):
        title, _, body = block.partition(":\n")
        if body.startswith("  --"):
            flags = re.findall(r"^  (--\S+(?: \S+)?)\s{2,}(.+)$", body, re.MULTILINE)
            assert len(flags) == len(re.findall(r"^  --", body, re.MULTILINE))
            yield title, "".join(f"| `{flag}` | {meaning} |\n" for flag, meaning in flags)


def tables():
    users = {}
    for command in COMMANDS:
        for group in help_groups(command):
            users.setdefault(group, []).append(f"`{command}`")
    return "".join(
        f"\n## {title}\n\nFor {', '.join(commands)}.\n\n| flag | meaning |\n|---|---|\n{rows}"
        for (title, rows), commands in users.items()
    )


def introduction():
    return PAGE.read_text().partition("\n## ")[0]


def test_the_page_equals_the_help():
    assert "--tensor-parallel-size N" in tables()
    assert PAGE.read_text() == introduction() + tables(), "run `python -m tests.test_flag_reference`"


if __name__ == "__main__":
    PAGE.write_text(introduction() + tables())
