import pytest

from bossflow import BossflowError
from bossflow.prompts import MAX_LENGTH, MAX_PROMPTS, checked_prompts

PROMPTS = ["a café, at night", "<b>two</b>; dogs"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ["\n", "\r\n", "\r", " \r\n\r\n\t\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, separator):
    (tmp_path / "prompts.txt").write_bytes(separator.join(["", *PROMPTS, ""]).encode(encoding))
    assert checked_prompts(tmp_path / "prompts.txt") == PROMPTS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n \n", "no prompts"),
        ("a café".encode("cp1252"), "Save it as UTF-8"),
        (b"PK\3\4\0\0", "not a text file"),
        (b"a\n" * (MAX_PROMPTS + 1), "too many"),
        (b"a" * (MAX_LENGTH + 1), "characters long"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, data, cause):
    (tmp_path / "prompts.txt").write_bytes(data)
    with pytest.raises(BossflowError, match=cause):
        checked_prompts(tmp_path / "prompts.txt")


def test_one_string_is_not_taken_for_a_list_of_letters():
    with pytest.raises(BossflowError, match="list of strings"):
        checked_prompts("a cat")


def test_the_built_in_set_is_large_enough_to_hold_some_out():
    assert len(checked_prompts(None)) >= 50
