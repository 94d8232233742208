"""Files as people save them give the same picture, and bad or large ones are refused."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from tests.pictures.fakes import saved
from tvm_stack.engine.media.limits import MediaLimits
from tvm_stack.engine.media.picture_files import FORMATS, decoded, opened
from tvm_stack.errors import RequestError

RAMP = np.add.outer(np.arange(24) * 4, np.arange(40) * 3).astype(np.uint8)
COLOR = np.stack([RAMP, RAMP[::-1], 255 - RAMP], axis=-1)
PICTURE, GREY = Image.fromarray(COLOR), np.stack([RAMP] * 3, axis=-1)


def read(data, **limits):
    picture = decoded(opened(data, MediaLimits(**limits), "it"), "it")
    assert picture.mode == "RGB"
    return np.asarray(picture).astype(int)


def assert_near(data, expected, error=0):
    found = read(data)
    assert found.shape == expected.shape and np.abs(found - expected).mean() <= error


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format(kind):
    assert_near(saved(PICTURE, kind), COLOR, 0 if kind in ("PNG", "BMP", "TIFF") else 4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WebP", "TIFF", "AVIF"])
def test_each_orientation_is_turned_upright(kind):
    stored = [COLOR, COLOR[:, ::-1], COLOR[::-1, ::-1], COLOR[::-1]]
    stored += [each.swapaxes(0, 1) for each in stored]  # by the table of the EXIF standard
    for orientation, values in enumerate(stored, 1):
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(Image.fromarray(values), kind, exif=exif)
        assert_near(data, COLOR, 4)
        assert_near(data, np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))))
        assert_near(Image.open(io.BytesIO(data)), COLOR, 4)


def test_what_is_transparent_is_white():
    alpha = RAMP[:, ::-1]
    for values, front in ((COLOR, COLOR), (RAMP, GREY)):
        expected = 255 - (255 - front.astype(float)) * alpha[..., None] / 255
        assert_near(saved(Image.fromarray(np.dstack([values, alpha]))), expected.round())
    keyed = np.where(GREY == 12, 255, GREY)
    wide = Image.fromarray(RAMP.astype(np.uint16) * 257)
    for picture, key in ((wide, 12 * 257), (Image.fromarray(RAMP), 12), (Image.fromarray(GREY), (12,) * 3)):
        assert_near(saved(picture, transparency=key), keyed)
    for kind in ("PNG", "GIF"):
        assert_near(saved(Image.fromarray(RAMP).convert("P"), kind, transparency=12, optimize=False), keyed)


def test_grey_deep_palette_and_cmyk():
    assert_near(saved(Image.fromarray(RAMP)), GREY)
    assert_near(saved(Image.fromarray(RAMP), "JPEG", progressive=True), GREY, 1)
    assert_near(saved(Image.fromarray(RAMP > 99)), (GREY > 99) * 255)
    for kind, dtype in (("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")):
        assert_near(saved(Image.fromarray((RAMP.astype(int) * 257).astype(dtype)), kind), GREY)
    palette = COLOR.reshape(-1, 3)[:256]
    (indexed := Image.fromarray(RAMP).convert("P")).putpalette(palette.tobytes())
    assert_near(saved(indexed), palette[RAMP])
    inks = Image.frombytes("CMYK", PICTURE.size, np.dstack([255 - COLOR, 0 * RAMP]).tobytes())
    assert_near(saved(inks, "TIFF"), COLOR)
    assert_near(saved(inks, "JPEG"), COLOR, 2)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WebP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    assert_near(saved(PICTURE, kind, save_all=True, append_images=[ImageOps.invert(PICTURE)]), COLOR, 4)


def test_what_follows_a_picture_and_a_bad_orientation_do_no_harm():
    (exif := Image.Exif())[0x0112] = 0
    assert_near(saved(PICTURE, "JPEG", exif=exif) + b"a phone's video", COLOR, 3)
    assert_near(saved(PICTURE, "PNG", exif=b"Exif\0\0garbage"), COLOR)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_cut_or_damaged_file_is_refused_or_read(kind):
    data, rng = (
        saved(Image.frombytes("RGB", (40, 40), random.Random(0).randbytes(4800)), kind),
        random.Random(kind),
    )
    for length in (0, 3, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match=r"it is (cut short or damaged|not a picture in JPEG, PNG)"):
            read(data[:length])
    for _ in range(30):
        changed = bytearray(data)
        changed[rng.randrange(200)] = rng.randrange(256)
        try:
            assert read(bytes(changed), max_image_pixels=10**5).shape[2] == 3
        except RequestError as error:
            assert str(error).startswith("it ")


@pytest.mark.parametrize("kind", ["EPS", "PPM", "ICO", "TGA"])
def test_other_formats_are_not_opened(kind):
    with pytest.raises(RequestError, match="not a picture in JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF"):
        read(saved(PICTURE, kind))


def claiming(width, height):
    header = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    return saved(PICTURE)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(PICTURE)[33:]


@pytest.mark.filterwarnings("ignore:Image size")
def test_limits_come_before_decoding(monkeypatch):
    assert read(saved(PICTURE), max_image_pixels=960).size == 2880
    refusals = [
        (
            saved(PICTURE),
            {"max_image_pixels": 959},
            "40 by 24 pixels, but the limit is 959.*--max-image-pixels",
        ),
        (claiming(9000, 9000), {}, "9000 by 9000 pixels, but the limit is 67108864"),
        (claiming(10_000, 10_000), {}, "pixels, but the limit is 67108864"),
        (claiming(60_000, 60_000), {}, "pixels, but the limit is 67108864"),
        (claiming(1, 70_000), {}, "a side must have 1 to 65535"),
        (saved(Image.fromarray(RAMP.astype(np.float32)), "TIFF"), {}, "8 or 16 bits"),
    ]
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    for data, limits, message in refusals:
        with pytest.raises(RequestError, match=message):
            read(data, **limits)
