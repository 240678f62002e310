"""What reaches a terminal: control codes are written out, and every language stays as it is."""

import html
import logging

import pytest

import flax_profiling as fp
from flax_profiling._common.errors import logger
from support.cli import cli
from support.helpers import At, fit, warnings_in

CODES = "\x1b[2J\x07\r\n\x7f\x9b\u202e\u2066\ud800"
WRITTEN_OUT = r"\x1b[2J\x07\r\n\x7f\x9b\u202e\u2066\ud800"
# Two kinds of space, a Persian word, a right-to-left mark, and a family of emoji.
ORDINARY = "1\u00a0km\u3000\u0646\u0645\u06cc\u200c\u062f\u200f\U0001f469\u200d\U0001f467"


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING])
def test_the_logger_writes_codes_out_for_any_handler(level, caplog):
    caplog.set_level(logging.INFO)
    logger.log(level, "%s is 100%% of " + CODES, ORDINARY + CODES + "%s")
    assert caplog.messages == [f"{ORDINARY}{WRITTEN_OUT}%s is 100% of {WRITTEN_OUT}"]


def test_a_run_and_its_readers_show_text_and_pass_no_code(tmp_path, caplog, capsys):
    def speak(run):
        with run.span(CODES):
            run.report_finding(CODES, ORDINARY, advice=CODES)
        run.log({"sample": fp.Text(ORDINARY + CODES[-1]), CODES: "no number"})

    callbacks = fp.HealthCallback(), fp.GoodputCallback(), fp.ProgressCallback(), At(1, speak)
    result = fit(tmp_path, *callbacks, name=ORDINARY, max_steps=2)
    cli("report", result.directory, "--output", tmp_path / "page.html")

    out, err = capsys.readouterr()
    shown = {"warnings": "\n".join(warnings_in(caplog)), "progress and goodput": out, "answer": err}
    shown |= {command: cli(command, result.directory).out for command in ("summary", "watch")}
    for where, text in shown.items():
        assert ORDINARY in text and WRITTEN_OUT in text, where
        assert not set(text) & set(CODES) - set("[2J\n"), where
    page = html.unescape((tmp_path / "page.html").read_text("utf-8"))
    assert f">{ORDINARY}\\ud800\n</pre>" in page
