"""Image directories and stacks: numbering, bit depth and orientation."""

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import hierloss as hl
from hierloss.data.media import VideoData
from hierloss.data.media.images import ImageFiles, ImageHeader
from tests.data.media.factories import (
    EVENT_HEADER,
    decode_indices,
    load_video_data,
    make_frames,
    make_indexed_frames,
    write_table,
    write_video,
)

ORIENTATION_TAG = 274
SUBFILE_TYPE_TAG = 254


def write_labels(directory, frame_numbers, name="a"):
    rows = [(name, number, number) for number in frame_numbers]
    write_table(directory / "counts.tsv", [("file", "frame", "count"), *rows])


def write_numbered_images(directory, numbers, pattern="cam2_{:03}.png"):
    directory.mkdir(parents=True)
    for number, pixels in zip(numbers, make_indexed_frames(numbers), strict=True):
        Image.fromarray(pixels).save(directory / pattern.format(number))


def get_labelled_indices(data):
    """Return the indices in the pixels of the frames that have a label above 0."""
    clip = data.train[0]
    return decode_indices(clip["frames"][clip["targets"]["frame"][:, 0] > 0])


def write_16_bit_color(path, samples):
    codec, pixel_format = {".png": ("png", "rgb48be"), ".tif": ("tiff", "rgb48le")}.get(
        path.suffix, ("ppm", "rgb48be")
    )
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = samples.shape[:2]
    encoder.pix_fmt = pixel_format
    path.write_bytes(bytes(encoder.encode(av.VideoFrame.from_ndarray(samples, pixel_format))[0]))


def test_images_may_differ_in_size_depth_and_orientation(tmp_path):
    counts = [0, 7, 3, 10, 6]
    frames = make_frames(counts)
    write_video(tmp_path / "clips/cam", frames)
    directory = (tmp_path / "clips/cam").rename(tmp_path / "clips/cam.1")
    Image.fromarray(frames[1]).resize((96, 64), 0).convert("RGBA").save(directory / "1.png")
    Image.fromarray(frames[2, ..., 0].astype(np.uint16) * 257).save(directory / "2.png")
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    Image.fromarray(np.rot90(frames[3])).save(directory / "3.png", exif=exif)
    write_labels(tmp_path, [1, 2], "cam.1")
    actual = load_video_data().train[0]["frames"]
    torch.testing.assert_close(
        actual[[0, 2, 3]], torch.from_numpy(frames[[0, 2, 3]]).permute(0, 3, 1, 2) / 255
    )
    assert (actual[:, 0, 4::8, 4::8] > 0.5).sum((1, 2)).tolist() == counts
    assert load_video_data(size=24).frame_shape == (3, 16, 24)


@pytest.mark.parametrize(
    ("numbers", "expected_by_index"),
    [(range(1, 11), 6), ([0, 1, 2, 4, 5, 6, 7], 6), (range(0, 40, 5), 25)],
    ids=["one_based", "missing_image", "every_fifth"],
)
def test_numbers_that_differ_from_indices_are_ambiguous(tmp_path, numbers, expected_by_index):
    write_numbered_images(tmp_path / "clips/a", list(numbers))
    write_labels(tmp_path, [5])
    with pytest.raises(
        hl.InputError, match=r"row 2.*is ambiguous.*cam2_00\d.png.*data.frame_numbers=filename"
    ):
        load_video_data()
    assert get_labelled_indices(load_video_data(frame_numbers="index")) == [expected_by_index]
    data = load_video_data(frame_numbers="filename")
    assert get_labelled_indices(data) == [5]
    assert VideoData.open_new_source(data.state_dict(), "clips").get_index()["frame"].to_list() == list(
        numbers
    )


@pytest.mark.parametrize(
    ("numbers", "labelled", "expected"),
    [(range(100, 108), [5], [105]), (range(1, 9), [0, 5], [6]), ([0, 1, 2, 4, 5], [2], [2])],
)
def test_unambiguous_labels_use_indices(tmp_path, numbers, labelled, expected):
    write_numbered_images(tmp_path / "clips/a", list(numbers))
    write_labels(tmp_path, labelled)
    assert get_labelled_indices(load_video_data()) == expected


def test_unnumbered_image_does_not_shift_labels(tmp_path):
    write_numbered_images(tmp_path / "clips/a", range(8))
    Image.new("RGB", (64, 32)).save(tmp_path / "clips/a/background.png")
    write_labels(tmp_path, [5])
    with pytest.raises(hl.InputError, match=r"image 0 is named background.png"):
        load_video_data()


def test_missing_image_does_not_shift_events(tmp_path):
    write_numbered_images(tmp_path / "clips/a", [1, 2, 3, 6, 7, 8, 9])
    write_table(tmp_path / "events.tsv", [EVENT_HEADER, ("a", 0.5, 0.7, "door")])
    options = {"events": "events.tsv", "target": None, "target_path": None, "fps": 10}
    with pytest.raises(hl.InputError, match=r"gap before cam2_006.png"):
        load_video_data(**options)
    assert get_labelled_indices(load_video_data(frame_numbers="filename", **options)) == [6, 7]


@pytest.mark.parametrize("name", ["a/0.png", "a/0.tif", "a/0.pgm", "a.mkv"])
@pytest.mark.parametrize(("low", "high"), [(0, 4095), (29_300, 31_000), (3, 250)])
def test_16_bit_values_are_scaled_without_quantization(tmp_path, name, low, high):
    samples = np.linspace(low, high, 32 * 64).reshape(32, 64).astype(np.uint16)
    (path := tmp_path / "clips" / name).parent.mkdir(parents=True)
    if path.suffix == ".mkv":
        write_video(path, samples[None], codec="ffv1", pixel_format="gray16le")
    else:
        Image.fromarray(samples).save(path)
    write_labels(tmp_path, [0])
    np.testing.assert_allclose(
        load_video_data().train[0]["frames"][0, 1], (samples - low) / (high - low), atol=1e-6
    )
    actual = load_video_data(value_range=[0, 50_000]).train[0]["frames"][0, 1]
    np.testing.assert_allclose(actual, samples / 50_000, atol=1e-6)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_16_bit_color_keeps_its_precision(tmp_path, suffix):
    samples = np.random.default_rng(0).integers(0, 4096, (8, 12, 3), np.uint16)
    (tmp_path / "clips/a").mkdir(parents=True)
    write_16_bit_color(tmp_path / f"clips/a/0{suffix}", samples)
    write_labels(tmp_path, [0])
    actual = load_video_data(value_range=[0, 4095]).train[0]["frames"][0]
    np.testing.assert_allclose(actual.permute(1, 2, 0), samples / 4095, atol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_color_is_oriented_like_8_bit_color(tmp_path, orientation):
    samples = np.random.default_rng(0).integers(0, 2**16, (8, 12, 3), np.uint16)
    write_16_bit_color(path := tmp_path / "0.png", samples)
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    Image.new("RGB", (1, 1)).save("exif.png", exif=exif)
    donor = (tmp_path / "exif.png").read_bytes()
    exif_chunk = donor[donor.index(b"eXIf") - 4 : donor.index(b"IDAT") - 4]
    header_size = 33  # the signature and the IHDR chunk
    path.write_bytes(path.read_bytes()[:header_size] + exif_chunk + path.read_bytes()[header_size:])
    reader = ImageFiles(tmp_path, [ImageHeader.read(path)])
    with Image.open(path) as image:
        np.testing.assert_array_equal(
            next(reader.read([0], reader.size)) // 256, ImageOps.exif_transpose(image)
        )


def test_prediction_uses_the_value_range_of_training(tmp_path):
    for name, values in {"clips": [-10.0, 30.0], "new": [0.0, 10.0], "invalid": [0.0, np.nan]}.items():
        (tmp_path / name / "a").mkdir(parents=True)
        Image.fromarray(np.array([values], np.float32)).save(tmp_path / name / "a/0.tif")
    write_labels(tmp_path, [0])
    state = load_video_data().state_dict()
    assert VideoData.open_new_source(state, "new").read_rows(0, 0, 1)[0, 0].tolist() == [[0.25, 0.5]]
    with pytest.raises(hl.InputError, match=r"0.tif.*NaN"):
        VideoData.open_new_source(state, "invalid").read_rows(0, 0, 1)

    write_video(tmp_path / "eight_bit/a", make_frames([1]))
    state = load_video_data(path="eight_bit").state_dict()
    with pytest.raises(hl.InputError, match=r"trained on 8-bit frames.*data.value_range"):
        VideoData.open_new_source(state, "new")
    assert VideoData.open_new_source(state, "new", value_range=[0, 20]).read_rows(0, 0, 1).max() == 0.5


@pytest.mark.parametrize("value_range", [[5, 5], [1], "ab", [0, float("inf")], 4095])
def test_invalid_value_range_is_rejected(value_range):
    with pytest.raises(hl.InputError, match=r"data.value_range must be"):
        load_video_data(value_range=value_range)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp", ".gif"])
def test_each_page_of_a_stack_is_a_frame(tmp_path, suffix):
    (tmp_path / "clips").mkdir()
    for name, indices in {"a": range(20), "b": range(20, 25)}.items():
        first, *others = map(Image.fromarray, make_indexed_frames(indices))
        first.save(f"clips/{name}{suffix}", save_all=True, append_images=others, lossless=True, duration=100)
    write_labels(tmp_path, [17])
    data = load_video_data()
    assert [decode_indices(clip["frames"]) for clip in data.train] == [list(range(20)), list(range(20, 25))]
    assert get_labelled_indices(data) == [17]
    assert [decode_indices(data.source.read_rows(0, index, index + 1)) for index in (13, 2)] == [[13], [2]]


def test_thumbnail_pages_are_not_frames(tmp_path):
    first, second = map(Image.fromarray, make_indexed_frames([1, 2]))
    thumbnail = first.resize((8, 4))
    thumbnail.encoderinfo = {"tiffinfo": {SUBFILE_TYPE_TAG: 1}}
    (tmp_path / "clips/a").mkdir(parents=True)
    first.save("clips/a/stack.tif", save_all=True, append_images=[thumbnail, second])
    write_labels(tmp_path, [1])  # The table names the stack by its directory.
    assert decode_indices(load_video_data().train[0]["frames"]) == [1, 2]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fraction", [0.3, 0.5, 0.77])
def test_truncated_stack_is_rejected(tmp_path, fraction):
    first, *others = map(Image.fromarray, make_indexed_frames(range(10)))
    (path := tmp_path / "clips/a.tif").parent.mkdir()
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    write_labels(tmp_path, [1])
    with pytest.raises(hl.InputError, match=r"a.tif cannot be read"):
        load_video_data()
