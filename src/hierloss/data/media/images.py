"""Recordings stored as images: a directory with one file per frame, or one file with several pages."""

from __future__ import annotations

import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, TiffImagePlugin

from hierloss.data.media.frame_reader import FrameReader, Orientation, Size, check_pixel_count
from hierloss.data.media.recordings import import_optional
from hierloss.errors import InputError

_JPEG_SUFFIXES = {".jpg", ".jpeg", ".jfif"}
IMAGE_SUFFIXES = _JPEG_SUFFIXES | {".png", ".apng", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pnm"}
_PILLOW_FORMATS = ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM"]
_EXIF_ORIENTATIONS = {
    2: Orientation(flip_columns=True),
    3: Orientation(flip_rows=True, flip_columns=True),
    4: Orientation(flip_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_columns=True),
    7: Orientation(transpose=True, flip_rows=True, flip_columns=True),
    8: Orientation(transpose=True, flip_rows=True),
}


@dataclass(frozen=True, slots=True)
class ImageHeader:
    """The properties of an image file that are known without decoding it.

    Attributes:
        pages: The indices of the pages that are frames. Thumbnails and pyramid levels are not.
    """

    path: Path
    pages: tuple[int, ...] = (0,)
    has_high_depth: bool = False

    @staticmethod
    def read(path: Path) -> ImageHeader:
        if path.suffix.lower() in _JPEG_SUFFIXES:  # Further pictures in a JPEG file are previews.
            return ImageHeader(path)
        pages = []
        has_high_depth = False
        with _translate_errors(path), Image.open(path, formats=_PILLOW_FORMATS) as image:
            check_pixel_count(path, image.height, image.width)
            for index, page in enumerate(ImageSequence.Iterator(image)):
                if not _is_reduced_resolution(page):
                    pages.append(index)
                    has_high_depth |= _is_high_depth_gray(page) or _is_high_depth_color(page)
        return ImageHeader(path, tuple(pages) or (0,), has_high_depth)


class ImageFiles(FrameReader[tuple[Path, ImageFile.ImageFile]]):
    """The recording at `path`, whose frames are all pages of the files in `headers`, in that order.

    Attributes:
        is_stack: Whether the recording is one file with several pages.
        filename_numbers: The frame number in each file's name, or -1 for a name without digits.
            None if the names are not numbered, and for a stack.
    """

    def __init__(self, path: Path, headers: list[ImageHeader]) -> None:
        self.path = path
        self._headers = headers
        self._first_indices = np.cumsum([0, *(len(header.pages) for header in headers)])
        self.count = int(self._first_indices[-1])
        self.has_high_depth = any(header.has_high_depth for header in headers)
        self.is_stack = self.count > len(headers)
        self.filename_numbers = None
        if not self.is_stack:
            self.filename_numbers = _parse_frame_numbers([header.path.stem for header in headers])
        first_path = headers[0].path
        with _translate_errors(first_path), Image.open(first_path, formats=_PILLOW_FORMATS) as image:
            image.seek(headers[0].pages[0])
            check_pixel_count(first_path, image.height, image.width)
            width, height = ImageOps.exif_transpose(image).size
        self.size = (height, width)

    def get_filename(self, index: int) -> str:
        return self._headers[self._get_file_index(index)].path.name

    def _get_file_index(self, index: int) -> int:
        return int(np.searchsorted(self._first_indices, index, "right")) - 1

    def _iterate_frames(self, start: int) -> Iterator[tuple[int, tuple[Path, ImageFile.ImageFile]]]:
        for file_index in range(self._get_file_index(start), len(self._headers)):
            header = self._headers[file_index]
            with _translate_errors(header.path):
                image = Image.open(header.path, formats=_PILLOW_FORMATS)
            with image:
                for index, page in enumerate(header.pages, self._first_indices[file_index]):
                    if index >= start:
                        with _translate_errors(header.path):
                            image.seek(page)
                        yield index, (header.path, image)

    def _convert_frame(
        self, frame: tuple[Path, ImageFile.ImageFile], size: Size, keep_depth: bool
    ) -> np.ndarray:
        path, image = frame
        height, width = size
        check_pixel_count(path, image.height, image.width)
        with _translate_errors(path):
            if keep_depth and _is_high_depth_color(image):
                return _resize_channels(_decode_high_depth_color(path, image), size)
            image.draft("RGB", (max(size), max(size)))  # A large JPEG decodes faster at a reduced scale.
            upright = ImageOps.exif_transpose(image)
            if _is_high_depth_gray(upright):
                samples = np.asarray(upright)
                if not np.isfinite(samples).all():
                    raise ValueError("it contains NaN or infinite values")
                if keep_depth:
                    return _resize_channels(samples[..., None], size)
                if upright.mode == "F":
                    raise ValueError("it contains floats, and the run was trained on integers")
                upright = Image.fromarray((samples.clip(0, 65535) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # check_pixel_count applies
            # Pillow only warns when a TIFF file ends before its last page.
            if path.suffix.lower() in (".tif", ".tiff"):
                warnings.filterwarnings("error", "Corrupt EXIF data|Truncated File Read", UserWarning)
            yield
    except InputError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        SyntaxError,
        UserWarning,
        struct.error,
        Image.DecompressionBombError,
    ) as error:
        raise InputError(f"{path} cannot be read as an image: {error}. Replace or remove the file.") from None


def _is_reduced_resolution(page: Image.Image) -> bool:
    is_tiff = isinstance(page, TiffImagePlugin.TiffImageFile)
    return is_tiff and bool(page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1)


def _is_high_depth_gray(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_high_depth_color(image: Image.Image) -> bool:
    """Return whether `image` has several channels of more than 8 bits, which Pillow would reduce to 8."""
    if image.mode not in ("RGB", "RGBA") or not isinstance(image, ImageFile.ImageFile):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return max(image.tag_v2[TiffImagePlugin.BITSPERSAMPLE]) > 8
    arguments = image.tile[0].args if image.tile else None
    if image.format == "PPM":
        return isinstance(arguments, tuple) and arguments[-1] > 255
    return image.format == "PNG" and ";16" in str(arguments)


def _decode_high_depth_color(path: Path, image: ImageFile.ImageFile) -> np.ndarray:
    """Decode the current page of `image` with FFmpeg, as upright uint16 `[H, W, 3]`."""
    av = import_optional("av", "av")
    decoder = av.CodecContext.create(str(image.format).lower(), "r")
    decoder.thread_count = 1
    if image.format == "TIFF":
        decoder.options = {"page": str(image.tell() + 1)}
    elif image.tell():
        raise ValueError("animated PNG with 16-bit color is not supported")
    try:
        frame, *_ = decoder.decode(av.Packet(path.read_bytes()))
    except av.FFmpegError as error:
        raise ValueError(error) from None
    orientation = _EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())
    return orientation.transform_pixels(frame.to_ndarray(format="rgb48le", threads=1))


def _resize_channels(samples: np.ndarray, size: Size) -> np.ndarray:
    """Resize `samples` of shape `[H, W, 1]` or `[H, W, 3]` to float32 `[*size, 3]`."""
    height, width = size
    channels = [
        np.asarray(Image.fromarray(channel).resize((width, height), Image.Resampling.BILINEAR))
        for channel in samples.transpose(2, 0, 1).astype(np.float32, order="C")
    ]
    return np.broadcast_to(np.stack(channels, -1), (height, width, 3))


def _parse_frame_numbers(stems: list[str]) -> np.ndarray | None:
    """Return the first number in the file names that increases from each to the next, if there is one."""
    numbers_by_file = [[int(digits) for digits in re.findall(r"[0-9]{1,18}", stem)] for stem in stems]
    has_digits = np.array([bool(numbers) for numbers in numbers_by_file])
    candidates = list(zip(*filter(None, numbers_by_file), strict=False))
    for candidate in candidates:
        if (np.diff(candidate) > 0).all():
            frame_numbers = np.full(len(stems), -1)
            frame_numbers[has_digits] = candidate
            return frame_numbers
    return None
