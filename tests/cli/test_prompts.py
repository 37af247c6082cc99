import pytest

from accel.cli.prompts import read_prompts
from accel.cli.request import Request
from accel.errors import AccelError

PROMPTS = ["a café in Kyōto", "{red|blue} car, 富士山"]
CLEAN = {
    "prompts.txt": "a café in Kyōto\n{red|blue} car, 富士山\n",
    "prompts.jsonl": '{"prompt": "a café in Kyōto"}\n{"text": "{red|blue} car, 富士山"}\n',
}
VARIANTS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n"),
    "no last newline": lambda text: text.rstrip(),
    "spaces": lambda text: text.replace("\n", "  \n  "),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.jsonl", **defaults):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(path, Request(**defaults))

    return read


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", CLEAN)
def test_how_a_file_was_saved_does_not_matter(read, name, variant):
    assert read(VARIANTS[variant](CLEAN[name]), name) == [Request(prompt) for prompt in PROMPTS]


def test_json_lines_are_recognised_under_any_name(read):
    assert read(CLEAN["prompts.jsonl"], "prompts.txt") == [Request(prompt) for prompt in PROMPTS]


def test_text_may_start_with_a_brace_and_hold_a_unicode_line_separator(read):
    assert read("{red|blue}\u2028car", "prompts.txt") == [Request("{red|blue}\u2028car")]


def test_rows_override_the_flags_one_row_at_a_time(read):
    rows = """
    {"prompt": "a", "seed": 0, "size": "64x32", "num_inference_steps": 5.0, "guidance_scale": 2}
    {"prompt": "b", "text": "a caption", "seed": null, "batch": "2", "negative_prompt": "blur"}
    """
    assert read(rows, seed=7, steps=3) == [
        Request("a", seed=0, width=64, height=32, steps=5, guidance=2.0),
        Request("b", seed=7, steps=3, batch=2, negative_prompt="blur"),
    ]


def test_a_prompt_of_several_lines_is_kept_exactly(read):
    rows = '{"prompt": " a fox "}\n{"prompt": "user: hi\\nassistant:\\n"}'
    assert read(rows) == [Request("a fox"), Request("user: hi\nassistant:\n")]


def test_unknown_keys_are_named_once(read, capsys):
    assert read('{"prompt": "a", "step": 4}\n{"prompt": "b", "step": 5, "id": 1}') == [
        Request("a"),
        Request("b"),
    ]
    assert capsys.readouterr().err.count("ignoring id, step") == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"prompt": "a",}', "invalid JSON at column"),
        (b'["a"]', "not a JSON object"),
        (b'{"caption": "a"}', 'no "prompt" or "text"'),
        (b'{"prompt": ["a", "b"]}', '"prompt": expected a string'),
        (b'{"prompt": "a \\ud83d"}', '"prompt": expected whole characters'),
        (b'{"prompt": "a", "num_beams": 0}', '"num_beams": expected a whole number'),
        (b'{"prompt": "a", "steps": 0}', '"steps": expected a whole number'),
        (b'{"prompt": "a", "steps": 2.5}', '"steps": expected a whole number'),
        (b'{"prompt": "a", "seed": true}', '"seed": expected a whole number'),
        (b'{"prompt": "a", "width": 100}', '"width": expected a multiple of 8, such as 104'),
        (b'{"prompt": "a", "guidance": NaN}', '"guidance": expected a number'),
        ('{"prompt": "café"}'.encode("cp1252"), "not UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_line_and_cause(read, row, cause):
    with pytest.raises(AccelError, match=f"prompts.jsonl, line 3: .*{cause}"):
        read(b'{"prompt": "fine"}\r\n\r\n' + row)


def test_an_empty_file_is_an_error(read):
    with pytest.raises(AccelError, match="holds no prompts"):
        read("\ufeff\r\n")
