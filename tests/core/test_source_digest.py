import ast
from pathlib import Path

import pytest

import accel
from accel import machine

CODE = 'def f(x):\n    return {"a # b": x}, """c\n\n# d"""\n'
PROSE = (
    '"""A module."""\n\n\n# It\'s new.\ndef f(x):  # "\n    """One.\n\n    Two."""\n\n'
    '    # Why.\n    return {"a # b": x}, """c\n\n# d"""  # Last.\n'
)


def digest(folder, text):
    path = folder / f"{len(list(folder.iterdir()))}.py"
    path.write_text(text)
    return machine.source_digest(path)


def test_comments_and_docstrings_do_not_count(tmp_path):
    assert digest(tmp_path, PROSE) == digest(tmp_path, CODE)


@pytest.mark.parametrize("change", [("# b", "# e"), ("# d", "# e"), ("c\n\n", "c\n"), ("x}", "1}")])
def test_code_and_strings_count(tmp_path, change):
    assert digest(tmp_path, CODE.replace(*change)) != digest(tmp_path, CODE)


def test_no_statement_of_the_source_is_taken_for_prose():
    def statements(text):
        lines = (line.strip() for line in text.splitlines())
        return [line for line in lines if line.startswith(("return ", "def ", "import "))]

    for path in Path(accel.__file__).parent.glob("*.py"):
        expected = len(statements(ast.unparse(ast.parse(path.read_text()))))
        assert len(statements(machine._code(path))) == expected, path


def test_imports_are_followed(tmp_path):
    (tmp_path / "inner").mkdir()
    texts = {
        "inner/a.py": "from . import (\n    b,\n)\n",
        "inner/b.py": "def f():\n    from ..c import g\n",
        "c.py": "from .inner.a import b\n# from . import d\n",
        "d.py": "",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    found = machine.with_imports(tmp_path / "inner/a.py")
    assert sorted(path.stem for path in found) == ["a", "b", "c"]
