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
