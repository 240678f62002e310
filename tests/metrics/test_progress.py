"""The progress bar and its plain lines."""

import os
import pty
import re
import subprocess
import sys
import threading

import flax_profiling as fp
from support.helpers import At, fit, wait_until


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


FORKS = """
import io, logging, os, signal, sys, threading, time
from flax_profiling import ProgressCallback, Run

writing, parent = threading.Event(), os.getpid()

class Slow(io.RawIOBase):
    '''Keeps the stream's lock held long enough for a fork to meet it.'''
    terminal = False
    def writable(self): return True
    def isatty(self): return self.terminal
    def write(self, data):
        if os.getpid() == parent and threading.current_thread() is not threading.main_thread():
            writing.set()
            time.sleep(0.1)
        return len(data)

def worker_prints():
    assert writing.wait(60)
    if not (pid := os.fork()):
        signal.alarm(20)
        for stream in (sys.stdout, sys.stderr):
            print("worker", file=stream, flush=True)
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0

sys.stdout = sys.stderr = io.TextIOWrapper(io.BufferedWriter(Slow()), "utf-8")
threading.Thread(target=logging.getLogger("flax_profiling").warning, args=["full"]).start()
results = [worker_prints()]
for Slow.terminal in (False, True):
    with Run(output_dir=sys.argv[1], callbacks=[ProgressCallback(every_seconds=0.01)]) as run:
        for _ in range(3):
            writing.clear()
            with run.step() as step:
                step.report({"loss": 1.0})
            results.append(worker_prints())
os.write(1, repr(results).encode())
"""


def test_a_worker_forked_during_a_warning_a_line_or_the_bar_can_print(tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", FORKS, tmp_path]
    output = subprocess.check_output(command, env={**os.environ, "TERM": "xterm"}, timeout=240)
    assert output.decode() == repr([True] * 7)
