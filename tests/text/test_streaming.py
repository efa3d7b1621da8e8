import pytest
from hypothesis import given
from hypothesis import strategies as st

from tmcy.text.streaming import Detokenizer, StopPhrases, StopStrings
from tmcy.text.tokenizer import Tokenizer

BYTES = {byte: bytes([byte]) for byte in range(256)}


def test_characters_split_into_byte_tokens_arrive_whole(any_form):
    tokenizer = Tokenizer(any_form)
    ids = tokenizer.encode("🦜龘", add_special_tokens=False)
    assert len(ids) >= 7
    for cut in range(len(ids) + 1):
        streamed = Detokenizer(tokenizer.spellings, tokenizer.prefixes_space)
        text = "".join(streamed.push([token]) for token in ids[:cut])
        assert text == Detokenizer(tokenizer.spellings, tokenizer.prefixes_space).push(ids[:cut])
        assert text == ("🦜龘" if cut == len(ids) else "🦜" if cut >= len(ids) - 3 else "")


@given(st.lists(st.binary(max_size=4) | st.text(max_size=2).map(str.encode)))
def test_any_bytes_decode_as_they_would_all_at_once(pieces):
    detokenizer = Detokenizer(BYTES)
    text = "".join(detokenizer.push(piece) for piece in [*pieces, b"."])
    assert text == (b"".join(pieces) + b".").decode(errors="replace")


def test_a_stop_string_across_tokens_neither_leaks_nor_takes_text_with_it():
    stops = StopStrings(["\nQ:"])
    assert [stops.push(piece) for piece in ("7.\n", "Q", ":", "more")] == ["7.", "", "", ""]
    assert (stops.matched, stops.finish()) == ("\nQ:", "")


def test_held_text_is_released_when_generation_ends_first():
    stops = StopStrings(["\nQ:"])
    assert [stops.push("7.\n"), stops.push("Q"), stops.finish()] == ["7.", "", "\nQ"]
    assert stops.matched is None


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3))
def test_the_text_ends_before_the_first_stop_string_to_be_completed(pieces, strings):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if endings := [string for string in strings if whole[:end].endswith(string)]:
            expected = whole[: end - max(map(len, endings))]
            break
    stops = StopStrings(strings)
    assert "".join(map(stops.push, pieces)) + stops.finish() == expected


@pytest.mark.parametrize("size", [1, 2, 6])
@pytest.mark.parametrize(
    ("ids", "stopped", "stop_ids"),
    [([9, 1, 2, 9, 1, 2, 3], True, [1, 2, 3]), ([9, 1, 2, 7], True, [7]), ([9, 1, 2], False, []), ([2, 3], True, [])],
)
def test_only_the_phrase_that_stopped_the_request_is_kept_back(size, ids, stopped, stop_ids):
    phrases = StopPhrases([(7,), (1, 2, 3)])
    given_out = [token for start in range(0, len(ids), size) for token in phrases.push(ids[start : start + size])]
    rest, held = phrases.finish(stopped)
    assert (given_out + rest + held, held) == (ids, stop_ids)


def test_a_hidden_token_counts_in_a_stop_string_and_never_shows():
    stops = StopStrings(["<s>user"], {"<s>": 1})
    pieces = [("a", 5), ("", 1), ("us", 6), ("!", 7), ("", 1), ("user", 8)]
    assert [stops.push(*piece) for piece in pieces] == ["a", "", "", "us!", "", ""]
    assert (stops.matched, stops.matched_text) == ("<s>user", "user")
