import pytest

from tmcy.core.files import read_json, read_text

TEXT = "Größe\n\n你好 🦜\u2028still the third line"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_ending_reads_alike(tmp_path, encoding, ending):
    path = tmp_path / "text"
    path.write_bytes((TEXT + "\n").replace("\n", ending).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{\n"a": "Größe"}'.encode("cp1252"), "line 2: this is not UTF-8"),
        ('{\n"a": 1\n}'.encode("utf-16")[:-1], "UTF-16 text is damaged"),
        (b'{\n\n"a": 1,,}', "line 3, column 8"),
        (b"[1]", "expected a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=["legacy encoding", "cut short", "syntax", "not an object", "too deep"],
)
def test_an_unreadable_file_is_named_with_the_place(tmp_path, content, complaint):
    path = tmp_path / "settings.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"settings.json.*{complaint}"):
        read_json(path)
