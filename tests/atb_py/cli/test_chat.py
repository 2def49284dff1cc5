import io
import sys

import pytest

import atb_py as atb
from atb_py.cli import chat
from atb_py.errors import printable


@pytest.fixture(scope="module")
def answer(tiny):
    llm = atb.LLM(tiny[0])

    def answer(*turns):
        messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
        return llm.chat(messages, max_new_tokens=12).text

    return answer


@pytest.fixture
def talk(tiny, command, monkeypatch):
    def talk(*lines):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        status, printed = command("chat", tiny[0], "--max-new-tokens=12")
        assert status == 0
        return printed

    return talk


def test_it_keeps_the_conversation_but_for_a_turn_that_fails(talk, answer):
    out, err = talk("Hi", "", "x" * 2000, "More", "/clear", "Hi", "/exit", "Unread")
    first = answer("Hi")
    assert out == printable(f"{first}\n{answer('Hi', first, 'More')}\n{first}\n")
    assert "exceed the model's context" in err


def test_input_that_is_no_text_gets_one_line(tiny, command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xff\n"), "utf-8"))
    assert command("chat", tiny[0])[0].startswith("atb: standard input: ")


def test_ctrl_c_stops_the_answer_and_not_the_program(talk, answer, monkeypatch):
    shown = []

    def interrupt_once(piece):
        shown.append(piece)
        if len(shown) == 2:
            raise KeyboardInterrupt
        return piece

    monkeypatch.setattr(chat, "printable", interrupt_once)
    assert talk("Hi", "More").out == f"{shown[0]}\n{answer('Hi', shown[0] + shown[1], 'More')}\n"
