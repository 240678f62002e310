"""The progress bar and its plain lines."""

import os
import pty
import re
import sys
import threading

import flax_profiling as fp
from helpers import At, fit, wait_until


def test_a_file_gets_plain_lines(tmp_path, capsys):
    output = []

    def until_shown(run):
        wait_until(lambda: output.append(capsys.readouterr().out) or "step 4/" in "".join(output))

    fit(tmp_path, fp.ProgressCallback(every_seconds=0.05), At(4, until_shown), max_steps=8)
    lines = ("".join(output) + capsys.readouterr().out).splitlines()
    assert any(re.fullmatch(r"job  step 4/8  loss 0.25  .*s/step  ETA .*s", line) for line in lines)
    assert lines[-1].startswith("job  step 8/8  loss 0.125")
    assert all(line.isprintable() for line in lines)


def test_a_terminal_gets_a_bar_and_the_name_stays_text(tmp_path, monkeypatch):
    screen, terminal = pty.openpty()
    shown = []

    def read():
        with open(screen, "rb", buffering=0) as file:
            while b"END" not in b"".join(shown):
                shown.append(file.read(4096))

    reader = threading.Thread(target=read)
    reader.start()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with open(terminal, "w", encoding="utf-8") as file:
        monkeypatch.setattr(sys, "stdout", file)
        fit(tmp_path, fp.ProgressCallback(), name="[red]x", max_steps=8)
        assert sys.stdout is file
        os.write(terminal, b"END")
        reader.join()
    text = b"".join(shown).decode()
    assert "[red]x" in text and "━" in text and "step 8/8  loss 0.125" in text
