import pytest
from PIL import Image

from accel.cli.output import Output
from accel.errors import AccelError

PICTURE = Image.new("RGB", (8, 8), "red")


def test_a_folder_continues_after_its_highest_number(tmp_path):
    (tmp_path / "0007.png").write_text("earlier")
    output = Output(tmp_path, count=2, overwrite=True)
    assert [output.save(PICTURE, {}).name for _ in range(2)] == ["0008.png", "0009.png"]
    assert (tmp_path / "0007.png").read_text() == "earlier"


def test_a_file_is_replaced_only_on_request(tmp_path):
    path = tmp_path / "fox.jpg"
    path.write_text("earlier")
    with pytest.raises(AccelError, match="--overwrite"):
        Output(path, count=1, overwrite=False)
    Output(path, count=1, overwrite=True).save(PICTURE, {})
    assert Image.open(path).format == "JPEG"


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_picture(tmp_path):
    path = tmp_path / "fox.png"
    output = Output(path, count=1, overwrite=False)
    path.write_text("another run's")
    assert Image.open(output.save(PICTURE, {})).size == PICTURE.size
    assert path.read_text() == "another run's"


def test_one_file_cannot_take_several_pictures(tmp_path):
    with pytest.raises(AccelError, match=r"2 pictures\. Give a folder"):
        Output(tmp_path / "fox.png", count=2, overwrite=False)


def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "fox.jpg"
    path.write_text("earlier")
    with pytest.raises(OSError, match="RGBA"):
        Output(path, count=1, overwrite=True).save(PICTURE.convert("RGBA"), {})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_an_unknown_format_does_not_become_a_folder(tmp_path):
    with pytest.raises(AccelError, match=r"Cannot save pictures as \.gif"):
        Output(tmp_path / "fox.gif", count=1, overwrite=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed_and_a_mode_kept(tmp_path, exists):
    file, link = tmp_path / "kept", tmp_path / "fox.png"
    link.symlink_to(file)
    if exists:
        file.touch(0o600)
    assert Output(link, count=1, overwrite=exists).save(PICTURE, {}) == link
    assert link.is_symlink() and Image.open(file).size == PICTURE.size
    assert (file.stat().st_mode & 0o777 == 0o600) == exists
