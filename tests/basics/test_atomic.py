import os
import stat
import subprocess
import sys

import pytest

from simsearch.atomic import replacing

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def write(path, text):
    with replacing(path) as aside:
        aside.write_text(text)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, error):
    write(tmp_path / "f", "earlier")

    def fail():
        with replacing(tmp_path / "f") as aside:
            aside.write_text("later")
            raise error

    with pytest.raises(error):
        fail()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_killed_write_leaves_the_earlier_file(tmp_path):
    write(tmp_path / "f", "earlier")
    script = """
import os, sys
from simsearch.atomic import replacing
with replacing(sys.argv[1]) as aside:
    aside.write_text("later")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "f"]).returncode == 9
    assert (tmp_path / "f").read_text() == "earlier"


@posix
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_a_link_is_followed_and_permissions_are_kept(tmp_path, mode):
    write(tmp_path / "f", "earlier")
    (tmp_path / "f").chmod(mode)
    (tmp_path / "link").symlink_to("f")
    with replacing(tmp_path / "link") as aside:
        assert not aside.stat().st_mode & 0o077  # never more open than the file it replaces
        aside.write_text("later")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "f").read_text() == "later"
    assert stat.S_IMODE((tmp_path / "f").stat().st_mode) == mode


@posix
def test_a_long_name_in_any_script(tmp_path):
    write(tmp_path / ("表" * 84), "text")
    assert (tmp_path / ("表" * 84)).read_text() == "text"


@posix
def test_what_is_no_file_is_refused_before_the_work_starts(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, reason in (
        (tmp_path, "directory"),
        (tmp_path / "pipe", "regular file"),
        (tmp_path / "no" / "f", "No such"),
    ):
        with pytest.raises(OSError, match=reason) as caught, replacing(path):
            pytest.fail("the work started")
        assert caught.value.filename == str(path)
    assert (tmp_path / "pipe").is_fifo()
