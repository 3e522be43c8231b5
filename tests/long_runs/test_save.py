import os
import stat
import sys

import pytest

from tests.long_runs.jobs import slow_experiment
from tests.long_runs.test_ranks import assert_same
from torchlt import risk
from torchlt._core import storage

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs modes, links and pipes")


@pytest.fixture(scope="module")
def result():
    return slow_experiment(trials=2)


@posix
@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_link_is_followed_and_the_mode_is_kept(result, mode, tmp_path):
    file, link = tmp_path / ("long" * 63), tmp_path / "link"
    link.symlink_to(file.name)
    result.save(link)
    file.write_bytes(b"")
    file.chmod(mode)
    result.save(link)
    assert link.is_symlink() and stat.S_IMODE(file.stat().st_mode) == mode
    assert_same(risk.load(file), result)


@posix
def test_a_pipe_is_written_to(result, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        result.save(tmp_path / "pipe")
        (tmp_path / "copy").write_bytes(reader.read())
    assert_same(risk.load(tmp_path / "copy"), result)


def test_errors_name_the_users_path(result, tmp_path):
    for path, kind in ((tmp_path / "missing" / "result.npz", FileNotFoundError), (tmp_path, OSError)):
        with pytest.raises(kind) as raised:
            result.save(path)
        assert raised.value.filename == str(path) and ".part" not in str(raised.value)


def test_drafts_of_killed_writers_are_cleared(result, tmp_path):
    own, other, users = (tmp_path / name for name in (".a.0123456789ab.part", ".b.0123456789ab.part", ".a.notes.part"))
    for path in (own, other, users):
        path.touch()
    result.save(tmp_path / "a")
    assert set(tmp_path.glob(".*")) == {other, users}
    slow_experiment(trials=2, checkpoint=tmp_path)
    assert set(tmp_path.glob(".*")) == {users}


@posix
def test_a_live_writer_outlasts_the_clearing_of_its_draft(result, tmp_path, monkeypatch):
    clearings = [tmp_path]
    monkeypatch.setattr("os.fsync", lambda _: clearings and storage.clear_drafts(clearings.pop()))
    result.save(tmp_path / "a")
    assert_same(risk.load(tmp_path / "a"), result)
