"""Reads and writes video frame by frame, through PyAV."""

import contextlib
import itertools
import math
import os
import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from tsr_jax import images
from tsr_jax.errors import UserError
from tsr_jax.images import Frame

# Other demuxers would follow playlists to other files and to the network.
_DEMUXER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf,flv,h264,hevc"}
_SYNC_OFFSETS = {188: 0, 192: 4, 204: 0}  # Of the byte 0x47, for each MPEG-TS packet size.
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_WIDE_PRIMARIES = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
_OUTPUT_TIME_BASE = Fraction(1, 90_000)
_OUTPUT_COLORSPACE = 6  # AVCOL_SPC_SMPTE170M, the matrix that PyAV's encoder converts RGB with.


def iter_frames(path: str) -> Iterator[tuple[int | None, Frame]]:
    """Yields the frames of each video stream in turn, with its number if there are several.

    For a damaged file, raises UserError after the last frame that can be decoded.
    """
    frame_count, is_complete = 0, True
    for stream_number in itertools.count():
        stream_count = 0
        try:
            with _open_container(path) as container:
                streams = [s for s in container.streams.video if not _is_cover_art(s)]
                stream_count = len(streams)
                decoder = _StreamDecoder(container, streams[stream_number])
                for frame in decoder:
                    frame_count += 1
                    yield (stream_number if stream_count > 1 else None), frame
                is_complete &= decoder.is_complete(path)
        except UserError:
            raise
        except Exception as error:  # Decoders raise almost any exception type for malformed data.
            if isinstance(error, OSError) and not isinstance(error, av.FFmpegError):
                raise UserError(error.strerror or str(error)) from None
            is_complete = False
        if stream_number + 1 >= stream_count:
            break
    if not frame_count:
        raise UserError("it is not an image or a video in a supported format, or it is cut off")
    if not is_complete:
        raise UserError(f"the video is cut off or damaged; {frame_count:,} frames could be read")


@contextlib.contextmanager
def _open_container(path: str) -> Iterator[InputContainer]:
    # A file object keeps FFmpeg from interpreting the path as a URL.
    with (
        open(path, "rb") as file,
        av.open(file, "r", container_options=_DEMUXER_OPTIONS) as video,
    ):
        yield video


def _is_cover_art(stream: av.VideoStream) -> bool:
    return Disposition.attached_pic in stream.disposition


class _StreamDecoder:
    """Continues past damaged packets, and detects truncation, which FFmpeg reports as the end."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self._container, self._stream = container, stream
        self._frame_interval = float(1 / (stream.guessed_rate or 25))
        self._reformatter = VideoReformatter()  # It caches the lookup table of an HDR conversion.
        self._is_damaged, self._end_time = False, -math.inf

    def __iter__(self) -> Iterator[Frame]:
        start_time = None
        for number, frame in enumerate(self._decode_packets()):
            time = number * self._frame_interval if frame.time is None else frame.time
            start_time = time if start_time is None else start_time
            self._is_damaged |= frame.is_corrupt
            image = _apply_display_matrix(self._convert_to_rgb(frame), frame)
            yield Frame(image, image.size, number, round(time - start_time, 6))

    def is_complete(self, path: str) -> bool:
        container = self._container
        if self._is_damaged:
            return False
        # MPEG streams store no duration: FFmpeg estimates it from the packets that are present.
        if container.format.name == "mpegts":
            return _has_whole_transport_packets(path)
        if container.format.name == "mpeg" or self._end_time == -math.inf:
            return True
        duration = (container.duration or 0) / av.time_base
        if container.format.name == "avi":  # FFmpeg scales an AVI's duration to the file's size.
            duration = self._stream.frames * float(self._stream.time_base or 0)
        # Containers measure their duration from time 0, or from an earlier first packet.
        expected_end_time = min(container.start_time or 0, 0) / av.time_base + duration
        return self._end_time >= expected_end_time - max(0.25, 2 * self._frame_interval)

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        for packet in self._container.demux():  # Of all streams, since audio may outlast the video.
            self._is_damaged |= packet.is_corrupt
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end_time = float((timestamp + (packet.duration or 0)) * packet.time_base)
                self._end_time = max(self._end_time, end_time)
            if packet.stream is self._stream:
                try:
                    yield from self._stream.decode(packet)
                except av.InvalidDataError:
                    self._is_damaged = True

    def _convert_to_rgb(self, frame: av.VideoFrame) -> Image.Image:
        """Converts to square pixels, and to BT.709 from HDR and wide-gamut color."""
        width = max(1, round(frame.width * float(self._stream.sample_aspect_ratio or 1)))
        images.require_size_limit((width, frame.height))
        is_wide = frame.color_trc in _HDR_TRANSFERS or frame.color_primaries in _WIDE_PRIMARIES
        try:
            return self._reformatter.reformat(
                frame,
                width=width,
                format="rgb24",
                src_color_range=frame.color_range,
                dst_color_trc=ColorTrc.BT709 if is_wide else None,
                dst_color_primaries=ColorPrimaries.BT709 if is_wide else None,
            ).to_image()
        except OSError:
            raise UserError(
                f"FFmpeg cannot convert its color encoding ({frame.format.name}, matrix "
                f"{frame.colorspace}, transfer {frame.color_trc}) to RGB"
            ) from None


def _has_whole_transport_packets(path: str) -> bool:
    """A cut file's length can be a multiple of another packet size than its own."""
    with open(path, "rb") as file:
        head, length = file.read(1024), os.fstat(file.fileno()).st_size
    return any(
        length % size == 0 and set(head[offset::size]) == {0x47}
        for size, offset in _SYNC_OFFSETS.items()
    )


def _apply_display_matrix(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    # It maps (x, y) to (a x + c y, b x + d y). FFmpeg reports its scale as the aspect ratio.
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    if a * d < b * c:
        image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return image.rotate(round(-math.degrees(math.atan2(b, a))), expand=True)


@contextlib.contextmanager
def open_writer(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that appends an image, at a time in seconds, to an H.264 MP4 file."""
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", options={"preset": "ultrafast", "crf": "23"})
        assert isinstance(stream, av.VideoStream)
        encoder, timestamp = stream.codec_context, -1
        encoder.time_base, encoder.colorspace = _OUTPUT_TIME_BASE, _OUTPUT_COLORSPACE

        def write_frame(image: Image.Image, time: float) -> None:
            nonlocal timestamp
            if timestamp < 0:  # 4:2:0 chroma needs an even width and height.
                encoder.width, encoder.height = (length + length % 2 for length in image.size)
            frame = av.VideoFrame.from_image(image)
            timestamp = max(timestamp + 1, round(time / _OUTPUT_TIME_BASE))
            frame.pts, frame.time_base = timestamp, _OUTPUT_TIME_BASE
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode(None))
