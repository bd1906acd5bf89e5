import os
import signal
import stat
import subprocess
import sys

import pytest

from exportslim import InputError
from exportslim.files import atomic_write


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model.pte"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"model.pte": b"old"}


def test_a_write_goes_through_a_link(tmp_path):
    link, path = tmp_path / "link", tmp_path / "model.pte"
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert path.read_bytes() == b"new"


def test_a_missing_folder_is_named(tmp_path):
    with (
        pytest.raises(InputError, match=r"Cannot write .*absent"),
        atomic_write(tmp_path / "absent" / "a.pte"),
    ):
        pass


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_the_draft_and_the_new_file_have_the_old_permissions(tmp_path, mode):
    link, path = tmp_path / "link", tmp_path / "model.pte"
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    with atomic_write(link) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (mode, b"new")


def test_a_new_file_follows_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    with atomic_write(tmp_path / "new"):
        pass
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize(
    ("may_give_away", "want"), [(True, (12, 34, 0o664)), (False, (0, os.getegid(), 0o644))]
)
def test_the_old_groups_rights_go_to_no_other_group(tmp_path, monkeypatch, may_give_away, want):
    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "model.pte").touch()
    os.chown(path, 12, 34)
    path.chmod(0o664)
    if not may_give_away:
        monkeypatch.setattr(os, "chown", refuse)
    with atomic_write(path):
        pass
    assert (path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == want


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with atomic_write(path) as file:
            file.write(b"new")
        assert path.is_fifo() and reader.read() == b"new"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_termination_leaves_no_draft_and_still_ends_the_process(tmp_path, number):
    script = f"""
import signal
from exportslim.files import atomic_write
signal.signal({number:d}, signal.SIG_DFL)
with atomic_write("a.pte"), atomic_write("b.ptd"):
    signal.raise_signal({number:d})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -number
    assert not list(tmp_path.iterdir())
