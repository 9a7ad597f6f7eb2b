"""Pictures of every mode become what a viewer shows, and bad ones are refused by name."""

import os
import time

import numpy as np
import pytest
from PIL import Image

from peerfl import InputError
from peerfl.data.images.decoding import in_workers, read_picture

GREY = np.arange(240, dtype=np.uint8).reshape(12, 20)
NOISE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


def read_back(picture, path, **options):
    picture.save(path, **options)
    return np.asarray(read_picture(path)).astype(int)


@pytest.mark.parametrize(
    ("picture", "name"),
    [
        *((Image.fromarray(GREY).convert(mode), "a.png") for mode in ("L", "LA", "P", "RGBA")),
        (Image.fromarray(GREY).convert("CMYK"), "a.tif"),
        *((Image.fromarray(GREY.astype("<u2") * 257), f"a.{s}") for s in ("png", "tif", "pgm")),
        (Image.fromarray((GREY.astype(int) * 257).astype(">u2")), "a.tif"),
        (Image.fromarray(GREY.astype(np.float32) / 255), "a.tif"),
    ],
)
def test_every_mode_keeps_its_shades(picture, name, tmp_path):
    assert (read_back(picture, tmp_path / name) == GREY[..., None]).all()


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.tif"])
def test_a_picture_is_turned_upright(name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned, so the viewer turns it clockwise
    upright = read_back(Image.fromarray(np.rot90(GREY)), tmp_path / name, exif=exif)
    assert np.abs(upright - GREY[..., None]).max() <= 8


def test_a_drawing_in_the_transparency_alone_is_black_on_white(tmp_path):
    ink = Image.fromarray(np.dstack([0 * GREY] * 3 + [GREY]))
    assert (read_back(ink, tmp_path / "a.png") == 255 - GREY[..., None]).all()


@pytest.mark.parametrize("draft", [False, True])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "gif"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_picture_is_named(suffix, draft, tmp_path):
    Image.fromarray(NOISE).save(path := tmp_path / f"cut.{suffix}")
    os.truncate(path, path.stat().st_size * 3 // 4)
    with pytest.raises(InputError, match=f"cut.{suffix}'"):
        read_picture(path, draft)


@pytest.mark.parametrize(
    ("size", "fault"),
    [("9000 9000", "80 million"), ("60000 60000", "80 million"), ("1 9000", "times as long")],
)
def test_a_huge_picture_is_refused_by_its_header(size, fault, tmp_path):
    (path := tmp_path / "a.pgm").write_text(f"P5 {size} 255\n")
    with pytest.raises(InputError, match=fault):
        read_picture(path)


def test_values_that_have_no_known_white_are_refused(tmp_path):
    with pytest.raises(InputError, match="outside 0 to 1;"):
        read_back(Image.fromarray(GREY.astype(np.float32)), tmp_path / "a.tif")


def test_postscript_is_not_opened_under_any_name(tmp_path):
    with pytest.raises(InputError, match="no known format"):
        read_back(Image.fromarray(GREY), tmp_path / "a.png", format="EPS")


def test_workers_keep_the_order_when_the_first_is_slowest():
    def echo(number):
        time.sleep(0.01 * (number == 0))
        return number

    assert list(in_workers(echo, range(600))) == list(range(600))
