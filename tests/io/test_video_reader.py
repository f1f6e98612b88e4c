"""Tests of video reading and writing: colour conversion, timestamps and damage detection."""

import gc
import io
import re
import struct
from fractions import Fraction

import cv2
import numpy as np
import pytest

from skinseg import SkinsegError, segment_video
from skinseg.io.streams import peek_stream
from skinseg.io.video.frames import Frame, FrameTiming
from tests.helpers.colours import CICP_ENCODINGS, compute_mean_difference, linearise_image
from tests.helpers.common import encode_image, save_file
from tests.helpers.videos import (
    FakePipe,
    av,
    make_moving_frames,
    make_noise_frames,
    make_ycbcr_frame,
    write_clip,
    write_tracks,
)
from tests.io.test_image_colour import SWAPPED_PROFILE

# isort: split
from skinseg.io.video.reader import count_frames, read_frames
from skinseg.io.video.writer import EncoderFrame, open_mp4_writer

# The luma weights of red and blue.
BT601 = (0.299, 0.114)
BT709 = (0.2126, 0.0722)
BT2020 = (0.2627, 0.0593)
SCENE = (make_moving_frames(1)[0] * 0.9).astype(np.uint8)


def round_trip_frame(tmp_path, frame, **tags):
    clip = write_clip(tmp_path / "a.mkv", [frame], "ffv1", frame.format.name, tags=tags)
    return next(read_frames(clip)).image


def read_until_error(source):
    images = []
    with pytest.raises(SkinsegError, match="damaged or truncated"):
        images.extend(frame.image for frame in read_frames(source))
    return images


@pytest.mark.parametrize(("code", "luma"), [(1, BT709), (6, BT601), (9, BT2020)])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("bits", "is_subsampled", "tolerance"), [(8, False, 0.5), (10, False, 0.1), (10, True, 0.3), (8, True, 0.6)]
)
def test_matrix_range_and_depth(tmp_path, code, luma, full_range, bits, is_subsampled, tolerance):
    smooth = cv2.resize(SCENE, None, fx=6, fy=6)
    frame = make_ycbcr_frame(smooth / 255, *luma, bits, full_range=full_range, is_subsampled=is_subsampled)
    image = round_trip_frame(tmp_path, frame, colorspace=code, color_range=1 + full_range)
    assert compute_mean_difference(image, smooth) < tolerance
    assert np.abs((image - smooth.astype(float)).mean(axis=(0, 1))).max() < 0.25


@pytest.mark.parametrize(
    ("size", "luma"), [((720, 576), BT601), ((480, 640), BT601), ((1280, 536), BT709), ((600, 800), BT709)]
)
@pytest.mark.parametrize("is_subsampled", [False, True])
def test_untagged_video_matrix_depends_on_size(tmp_path, size, luma, is_subsampled):
    red = np.full((*size[::-1], 3), (220, 60, 50))
    assert (
        compute_mean_difference(
            round_trip_frame(tmp_path, make_ycbcr_frame(red / 255, *luma, is_subsampled=is_subsampled)), red
        )
        < 2
    )


@pytest.mark.parametrize("space", CICP_ENCODINGS)
def test_primaries_and_transfer_functions(tmp_path, space):
    primaries, transfer, encode_signal = CICP_ENCODINGS[space]
    tags = {"color_primaries": primaries, "color_trc": transfer}
    frame = make_ycbcr_frame(encode_signal(linearise_image(SCENE)), *BT2020, 10)
    assert compute_mean_difference(round_trip_frame(tmp_path, frame, colorspace=9, **tags), SCENE) < 0.5
    rgb = av.VideoFrame.from_ndarray(
        np.rint(encode_signal(linearise_image(SCENE)) * 65535).astype(np.uint16), "rgb48le"
    )
    assert compute_mean_difference(round_trip_frame(tmp_path, rgb.reformat(format="gbrp16le"), **tags), SCENE) < 0.1


@pytest.mark.parametrize(("tags", "cause"), [({"colorspace": 14}, "ICtCp"), ({"color_trc": 9}, "logarithmic")])
def test_unsupported_colour_encoding_raises(tmp_path, tags, cause):
    with pytest.raises(SkinsegError, match=rf"a\.mkv.*{cause}"):
        round_trip_frame(tmp_path, make_ycbcr_frame(SCENE / 255, *BT709), **tags)


@pytest.mark.compatibility
@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.mov", "prores_ks", "yuva444p10le"), ("a.mov", "png", "rgba"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_video_alpha_channel(tmp_path, name, codec, pixel_format):
    opaque = cv2.cvtColor(SCENE, cv2.COLOR_RGB2RGBA)
    partly_transparent = opaque * (np.arange(48) >= 16)[:, None, None].astype(np.uint8) | opaque & np.uint8(
        [255, 255, 255, 0]
    )
    transparent_image, opaque_image = (
        frame.image
        for frame in read_frames(write_clip(tmp_path / name, [partly_transparent, opaque], codec, pixel_format))
    )
    assert not transparent_image[:16, :, :3].any() and np.array_equal(
        transparent_image[..., 3] > 127, partly_transparent[..., 3] > 127
    )
    assert (
        compute_mean_difference(transparent_image[16:, :, :3], SCENE[16:]) < 5
        and compute_mean_difference(opaque_image, SCENE) < 5
    )


@pytest.mark.compatibility
def test_video_icc_profile_conversion(tmp_path):
    jpeg = encode_image(SCENE[..., ::-1].copy(), "JPEG", quality=100, subsampling=0, icc_profile=SWAPPED_PROFILE)
    assert [
        compute_mean_difference(frame.image, SCENE) < 1
        for frame in read_frames(save_file(tmp_path / "a.mjpeg", jpeg * 2))
    ] == [True] * 2


def test_max_megapixels_applies_after_size_change(tmp_path):
    small, large = (
        write_clip(tmp_path / "a.h264", images).read_bytes()
        for images in (make_moving_frames(200), make_noise_frames(2))
    )
    frames = read_frames(FakePipe(small, large), 0.004)
    assert next(frames).image.shape == (48, 64, 3)
    with pytest.raises(SkinsegError, match="over the limit"):
        list(frames)


@pytest.mark.compatibility
def test_pixel_aspect_round_trip(tmp_path):
    frame = next(
        read_frames(write_clip(tmp_path / "a.mp4", make_moving_frames(2), tags={"sample_aspect_ratio": Fraction(4, 3)}))
    )
    with open_mp4_writer(str(tmp_path / "b.mp4")) as add_frame:
        add_frame(EncoderFrame(frame.image), frame)
    assert next(read_frames(tmp_path / "b.mp4")).pixel_aspect == Fraction(4, 3)


@pytest.mark.compatibility
def test_deinterlacing_keeps_first_field(tmp_path):
    fields = [np.roll(np.where(np.arange(64) < 16, 200, 40), 6 * step) for step in range(10)]
    interlaced = [
        np.dstack([np.tile([second_field, first_field], (24, 1)).astype(np.uint8)] * 3)
        for first_field, second_field in zip(fields[::2], fields[1::2], strict=True)
    ]
    clip = write_clip(tmp_path / "a.ts", interlaced, options={"flags": "+ildct", "crf": "5"})
    frames = list(read_frames(clip))
    assert np.diff([frame.time for frame in frames]) == pytest.approx([0.04] * 4)
    for frame, field in zip(frames[1:4], fields[2::2], strict=False):
        assert np.abs(frame.image[4:-4, :, 0] - field).max() < 40


CONTAINERS = [
    ("a.mp4", "libx264"),
    ("a.mp4", "libx265"),
    ("a.mp4", "mpeg4"),
    ("a.mkv", "libx264"),
    ("a.webm", "libvpx"),
    ("a.avi", "mpeg4"),
    ("a.wmv", "wmv2"),
    ("a.ogv", "libvpx"),
    ("a.flv", "flv"),
    ("a.ts", "mpeg2video"),
    ("a.vob", "mpeg2video"),
    ("a.mxf", "mpeg2video"),
    ("a.h264", "libx264"),
]


@pytest.mark.compatibility
@pytest.mark.parametrize(("name", "codec"), CONTAINERS)
def test_container_decodes_unless_truncated_or_zero_filled(tmp_path, name, codec):
    clip = write_clip(tmp_path / name, make_noise_frames(40), codec, tags={"bit_rate": 500_000})
    frames, complete = list(read_frames(clip)), clip.read_bytes()
    assert np.diff([frame.time for frame in frames]) == pytest.approx([0.04] * 39) and count_frames(clip, 1) == 40
    assert peek_stream(io.BytesIO(complete))[0]
    for fraction in (0.4, 0.75):
        head, zero_run = complete[: int(fraction * len(complete))], bytes(len(complete) // 6)
        decoded_images = read_until_error(save_file(clip, head))
        expected_images = {frame.image.tobytes() for frame in frames}
        assert len(decoded_images) > 40 * (fraction - 0.35) and all(
            image.tobytes() in expected_images for image in decoded_images
        )
        read_until_error(save_file(clip, head.ljust(len(complete), b"\0")))
        read_until_error(save_file(clip, head + zero_run + complete[len(head + zero_run) :]))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_truncated_video_yields_complete_frames_before_error(tmp_path, name):
    # The last two packets are frames that are shown before the one stored ahead of them.
    clip = write_clip(tmp_path / name, make_noise_frames(30), options={"x264-params": "bframes=2:b-adapt=0:scenecut=0"})
    with av.open(str(clip)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
    complete = clip.read_bytes()
    for packet_index in (17, 28, 29):
        for offset in (0, packets[packet_index][1] // 2):
            assert len(read_until_error(save_file(clip, complete[: packets[packet_index][0] + offset]))) == packet_index
            with pytest.raises(SkinsegError, match="damaged"):
                count_frames(clip, 1)


def test_undecodable_last_frame_raises(tmp_path):
    clip = write_clip(tmp_path / "a.mp4", make_noise_frames(12), options={"bf": "0"})
    with av.open(str(clip)) as container:
        last = max(packet.pos for packet in container.demux() if packet.size)
    complete = clip.read_bytes()
    read_until_error(save_file(clip, complete[:last] + b"\x7f" + complete[last + 1 :]))


@pytest.mark.parametrize("name", ["a.mts", "a.mkv", "a.mp4"])
def test_truncated_audio_is_accepted(tmp_path, name):
    clip = write_clip(tmp_path / name, make_noise_frames(10), audio_seconds=1)
    assert len(list(read_frames(save_file(clip, clip.read_bytes()[:-1000])))) == 10


@pytest.mark.parametrize("second_start", [0, 20, 9000])
def test_concatenated_recording_timestamps(tmp_path, second_start):
    parts = [
        write_clip(tmp_path / "a.mts", make_noise_frames(13), timestamps=range(start, start + 13)).read_bytes()
        for start in (7, second_start)
    ]
    times = [frame.time for frame in read_frames(save_file(tmp_path / "b.mts", b"".join(parts)))]
    assert len(times) == 26 and np.delete(np.diff(times), 12) == pytest.approx(0.04) and times[13] > times[12]


def test_missing_mpeg_ts_packets(tmp_path):
    clip = write_clip(tmp_path / "a.ts", make_noise_frames(30), options={"bf": "0"})
    with av.open(str(clip)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    complete = clip.read_bytes()
    read_until_error(save_file(clip, complete[: starts[17]] + complete[starts[20] :]))
    # A recording that starts between keyframes is not damaged.
    assert (
        len(list(read_frames(save_file(clip, complete[: 3 * 188] + complete[starts[4] :]))))
        == count_frames(clip, 1)
        == 20
    )


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.wmv", "wmv2"), ("a.flv", "flv")]
)
def test_timestamp_gaps_and_black_frames_are_accepted(tmp_path, name, codec):
    timestamps = [0, 1, 2, 30, 31, 90]
    clip = write_clip(
        tmp_path / name, [*make_noise_frames(3), *np.zeros((3, 64, 96, 3), np.uint8)], codec, timestamps=timestamps
    )
    assert [frame.time for frame in read_frames(clip)] == pytest.approx(np.array(timestamps) / 25)


@pytest.mark.compatibility
def test_piped_avi_with_non_utf8_metadata(tmp_path):
    data = b"".join(write_clip(FakePipe(), make_moving_frames(6), "mpeg4", container_format="avi").chunks)
    assert b"Lavf" in data
    assert len(list(read_frames(save_file(tmp_path / "a.avi", data.replace(b"Lavf", b"caf\xe9"))))) == 6


@pytest.mark.parametrize("container_format", ["matroska", "nut", "mpegts"])
def test_stream_decoding_latency(container_format):
    pipe = FakePipe()
    sent_counts = []

    def generate_images():
        for image in make_noise_frames(30):
            yield image
            sent_counts.append(len(pipe.chunks))

    write_clip(pipe, generate_images(), container_format=container_format, options={"tune": "zerolatency"})
    is_video, stream = peek_stream(io.BufferedReader(pipe))
    read_counts = [pipe.read_count for _ in read_frames(stream)]
    # The demuxer detects the end of a frame only at the start of the next.
    assert (
        is_video
        and len(read_counts) == 30
        and all(read_counts[index] <= sent_counts[max(index + 2, 3)] for index in range(27))
    )


@pytest.mark.compatibility
def test_stream_errors_and_interruption(tmp_path):
    chunks = write_clip(FakePipe(), make_noise_frames(30), container_format="nut").chunks
    with pytest.raises(KeyboardInterrupt):
        list(read_frames(FakePipe(*chunks[:-5], KeyboardInterrupt())))
    with pytest.raises(SkinsegError, match=r"^stdin: .*index last"):
        list(read_frames(FakePipe(write_clip(tmp_path / "a.mov", make_noise_frames(3)).read_bytes()), name="stdin"))
    with pytest.raises(SkinsegError, match="over the limit"):
        list(read_frames(FakePipe(*chunks), 0.001))
    assert len(list(read_frames(io.BytesIO((tmp_path / "a.mov").read_bytes())))) == 3


def test_frames_are_freed_without_the_garbage_collector(tmp_path):
    clip = write_clip(tmp_path / "a.mp4", make_moving_frames(30))
    gc.collect()
    gc.disable()
    try:
        for _ in read_frames(clip):
            pass
        assert sum(type(instance) is av.VideoFrame for instance in gc.get_objects()) < 10
    finally:
        gc.enable()


@pytest.mark.compatibility
def test_writer_rebases_timestamps_and_letterboxes(tmp_path):
    large = cv2.resize(SCENE, (256, 200))
    images, starts = [large, np.full((100, 64, 3), 200, np.uint8), large], [3_600_000, 3_600_040, 3_600_500]
    with open_mp4_writer(str(tmp_path / "a.mp4")) as add_frame:
        for number, (image, start) in enumerate(zip(images, starts, strict=True)):
            add_frame(EncoderFrame(image), Frame(number, image, FrameTiming(start, 40, Fraction(1, 1000))))
    frames = list(read_frames(tmp_path / "a.mp4"))
    assert [frame.time for frame in frames] == [0, 0.04, 0.5] and compute_mean_difference(frames[0].image, large) < 2.5
    assert np.flatnonzero(frames[1].image[100, :, 1] > 100).tolist() == list(range(64, 192))


@pytest.mark.parametrize(
    ("codec", "pixel_format", "bits"),
    [
        ("ffv1", "gray", 8),
        ("ffv1", "gray10le", 10),
        ("ffv1", "gray16le", 16),
        ("libx265", "gray", 8),
        ("libx265", "gray10le", 10),
    ],
)
@pytest.mark.parametrize("is_limited", [False, True])
def test_monochrome_range_is_applied(tmp_path, codec, pixel_format, bits, is_limited):
    expected = np.tile(np.arange(256), (64, 1))
    codes = (16 + expected * 219 / 255) * 2 ** (bits - 8) if is_limited else expected / 255 * (2**bits - 1)
    frame = av.VideoFrame(256, 64, pixel_format)
    np.frombuffer(frame.planes[0], np.uint8 if bits == 8 else np.uint16).reshape(64, -1)[:, :256] = np.rint(codes)
    frame.color_range = 1 if is_limited else 2
    options = {"x265-params": "log-level=none:lossless=1"} if codec == "libx265" else {}
    tags = {"color_range": frame.color_range}
    (decoded,) = read_frames(write_clip(tmp_path / "a.mkv", [frame], codec, pixel_format, tags=tags, options=options))
    assert np.abs(decoded.image - expected[..., None]).max() <= (bits == 8 and is_limited)
    assert decoded.image[0, [0, -1], 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.avi", "rawvideo", "gray"), ("a.mkv", "ffv1", "gray16le"), ("a.mp4", "libx264", "yuv420p")],
)
@pytest.mark.parametrize("colour_index", [0, 1])
def test_track_selection_prefers_colour(tmp_path, name, codec, pixel_format, colour_index):
    colour_images = [0 * SCENE] * 7 + [SCENE] * 5
    tracks = [([cv2.resize(SCENE[..., [0, 0, 0]], (128, 96))] * 12, codec, pixel_format)]
    tracks.insert(colour_index, (colour_images, "libx264", "yuv420p"))
    *_, last = read_frames(write_tracks(tmp_path / name, tracks))
    assert last.number == 11 and last.image.shape == SCENE.shape and compute_mean_difference(last.image, SCENE) < 6


@pytest.mark.compatibility
@pytest.mark.parametrize(("default_index", "expected_width"), [(None, 128), (0, 64), (2, 96)])
def test_track_selection_prefers_default_then_largest(tmp_path, default_index, expected_width):
    tracks = [([cv2.resize(SCENE, (width, 48))] * 3, "ffv1", "yuv420p") for width in (64, 128, 96)]
    clip = write_tracks(tmp_path / "a.mkv", tracks, default_index=default_index)
    for source in (clip, FakePipe(clip.read_bytes())):
        assert next(read_frames(source)).image.shape[1] == expected_width


def add_clean_aperture(data, width, height, x_offset):
    """Insert a `clap` box into an H.264 MOV whose `moov` box is last."""
    data, box = bytearray(data), struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, x_offset, 1, 0, 1)
    position = data.rindex(b"avcC") - 4
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.rindex(parent, 0, position) - 4
        data[start : start + 4] = (int.from_bytes(data[start : start + 4]) + len(box)).to_bytes(4)
    return bytes(data[:position] + box + data[position:])


@pytest.mark.compatibility
@pytest.mark.parametrize(("size", "expected_size"), [((48, 40), (48, 40)), ((47, 39), (46, 38))])
def test_clap_and_pixel_crop_are_applied(tmp_path, size, expected_size):
    uncropped = write_clip(tmp_path / "a.mov", make_moving_frames(2))
    expected = next(read_frames(uncropped)).image[4:, 12:][: expected_size[1], : expected_size[0]]
    cropped = save_file(tmp_path / "b.mov", add_clean_aperture(uncropped.read_bytes(), *size, x_offset=4))
    with av.open(str(cropped)) as source, av.open(str(tmp_path / "b.mkv"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    assert b"\x54\xcc\x81\x0c" in (tmp_path / "b.mkv").read_bytes()  # PixelCropLeft is 12.
    for path in (cropped, tmp_path / "b.mkv"):
        assert np.array_equal(next(read_frames(path)).image, expected)


def test_invalid_icc_profile_warns_once(tmp_path):
    clip = save_file(tmp_path / "a.mjpeg", 3 * encode_image(SCENE, "JPEG", icc_profile=b"not a profile"))
    with pytest.warns(UserWarning, match=r"a\.mjpeg.*profile is unreadable") as caught:
        assert len(list(segment_video(clip, "paper"))) == 3
    assert len(caught) == 1


@pytest.mark.parametrize(("name", "packet_size"), [("a.ts", 188), ("a.m2ts", 192)])
def test_mpeg_ts_truncated_inside_any_packet_raises(tmp_path, name, packet_size):
    clip = write_clip(tmp_path / name, make_moving_frames(40), audio_seconds=1.6)
    data = clip.read_bytes()
    assert count_frames(clip, 1) == 40
    for packet_index in np.random.default_rng(0).integers(20, len(data) // packet_size * 3 // 4, 25):
        with pytest.raises(SkinsegError, match="damaged"):
            count_frames(save_file(clip, data[: packet_index * packet_size + 1 + packet_index % 180]), 1)


@pytest.mark.parametrize(
    "movflags", ["frag_keyframe", "frag_keyframe+delay_moov", "frag_keyframe+delay_moov+dash+global_sidx"]
)
def test_fragmented_mp4_truncated_inside_a_box_raises(tmp_path, movflags):
    clip = write_clip(tmp_path / "a.mp4", make_noise_frames(40), audio_seconds=1.6, movflags=movflags)
    data = clip.read_bytes()
    assert count_frames(clip, 1) == 40 and count_frames(save_file(clip, data[: data.rindex(b"mfra") - 4]), 1) == 40
    starts = [match.start() - 4 for match in re.finditer(b"moof", data)][1:]
    assert len(starts) >= 2
    # Only a segment index can show a truncation exactly between two fragments.
    for offset in (-30, 4, 8, 40, *([0] if "sidx" in movflags else [])):
        for start in starts:
            read_until_error(save_file(clip, data[: start + offset]))


def test_stale_duration_tag_outside_matroska_is_ignored(tmp_path):
    clip = write_clip(tmp_path / "a.webm", make_noise_frames(5), "libvpx")
    with av.open(str(clip)) as source, av.open(str(tmp_path / "a.ogv"), "w") as target:
        stream = target.add_stream("libvpx", 25, width=96, height=64)
        stream.metadata["DURATION"] = "00:00:09.000000000"
        for frame in [*source.decode(), None]:
            target.mux(stream.encode(frame))
    assert count_frames(tmp_path / "a.ogv", 1) == 5
