import errno
import os
import stat
import subprocess
import sys

import pytest

from simsearch.atomic import part_beside, replacing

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


WRITER = """
import sys
from simsearch.atomic import part_beside, replacing
with replacing(sys.argv[1]) as file, part_beside(sys.argv[1]) as folder:
    file.write_text("theirs")
    (folder / "inner").mkdir(parents=True)
    print(flush=True)
    sys.stdin.read()
"""


def started_writer(path):
    writer = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline()
    return writer


def test_a_killed_write_leaves_the_earlier_file_and_the_next_write_clears_up(tmp_path):
    write(tmp_path / "f", "earlier")
    (tmp_path / ".f.mine.part").write_text("somebody else's")
    with started_writer(tmp_path / "f") as writer:
        writer.kill()
    assert (tmp_path / "f").read_text() == "earlier"
    assert len(os.listdir(tmp_path)) > 2
    write(tmp_path / "f", "later")
    assert sorted(os.listdir(tmp_path)) == [".f.mine.part", "f"]


def test_the_part_of_a_live_writer_is_left_alone(tmp_path):
    with started_writer(tmp_path / "f") as writer, part_beside(tmp_path / "f") as ours:
        ours.write_text("in this process")
        write(tmp_path / "f", "meanwhile")
        assert ours.exists()
    assert writer.returncode == 0
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


def test_a_file_system_without_a_flush_is_written_to_but_a_failed_flush_is_an_error(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(answer, os.strerror(answer))

    monkeypatch.setattr(os, "fsync", fsync)
    answer = errno.EINVAL
    write(tmp_path / "f", "earlier")
    answer = errno.EIO
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        write(tmp_path / "f", "later")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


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
