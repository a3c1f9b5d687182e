"""`gpubuf inspect` and `gpubuf convert`."""

import re

import numpy as np
import pytest
from PIL import Image, ImageSequence

from dataset_lerobot import robot_episodes, write_lerobot
from dataset_truth import assert_episodes, rollouts, stored
from dataset_writers import write_d4rl, write_dreamer, write_exorl, write_ogbench
from gpubuf import Buffer, FormatError, read
from gpubuf.cli import main


def inspect(capsys, *arguments):
    status = main(["inspect", *map(str, arguments)])
    out, err = capsys.readouterr()
    return status, re.sub(" +", " ", out), err


def test_report(tmp_path, capsys):
    truth = rollouts((2, 4, 9))
    for rollout in truth:
        rollout.reward[:] = 0.5
    status, out, _ = inspect(capsys, write_d4rl(tmp_path, truth))
    assert status == 0
    assert {
        "format d4rl, 1 file",
        "steps 18",
        "episodes 3, of which 2 reach a termination",
        "lengths mean 6, min 3, median 5, max 10",
        "returns mean 2.5, min 1, median 2, max 4.5",
        "memory 504 B, at 28 bytes a step uncompressed",
        "other keys infos/qpos",
        "obs float32 (3,) 216 B",
    } <= set(out.splitlines())


@pytest.mark.parametrize("write", [write_exorl, write_ogbench])
def test_pictures_show_the_chosen_episode(tmp_path, capsys, write):
    truth = rollouts((2, 3), frame=(3, 8, 8) if write is write_exorl else (8, 8, 3))
    sheet, gif = tmp_path / "sheet.png", tmp_path / "episode.gif"
    options = ["--sheet", sheet, "--gif", gif, "--episode", -1]
    assert inspect(capsys, write(tmp_path, truth), *options)[0] == 0
    frames = truth[1].obs.transpose(0, 2, 3, 1) if write is write_exorl else truth[1].obs
    with Image.open(gif) as image:
        shown = [np.asarray(f.convert("RGB"))[::16, ::16] for f in ImageSequence.Iterator(image)]
    np.testing.assert_array_equal(shown, frames)
    with Image.open(sheet) as image:
        pixels = np.asarray(image)
    tiles = [pixels[16:144:16, 2 + 130 * i :: 16][:, :8] for i in range(4)]
    np.testing.assert_array_equal(tiles, frames)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--episode", 4], "from 0 to 3"),
        (["--image", "action"], "one of ['obs']"),
        (["--keys", "reward"], "no image field"),
        (["--fps", 0], "--fps"),
        (["--format", "macaw"], "has no 'actions'"),
        (["--gif", "no/such/folder/a.gif"], "No such file"),
    ],
)
def test_errors_are_one_line(tmp_path, capsys, options, message):
    write_exorl(tmp_path, rollouts(frame=(3, 8, 8)))
    status, _, err = inspect(capsys, tmp_path, "--gif", tmp_path / "a.gif", *options)
    assert status == 1 and message in err and err.count("\n") == 1


def test_names_from_files_stay_text(tmp_path, capsys):
    name = "\x1b[2J\n\x9b\u202e"
    write_dreamer(tmp_path, rollouts(), extra=lambda r: {name: r.obs, "log_" + name: r.obs})
    out = inspect(capsys, tmp_path)[1]
    (tmp_path / f"{name}.npz").touch()
    err = inspect(capsys, tmp_path)[2]
    for text in (out, err):
        assert r"\x1b[2J\n\x9b\u202e" in text
        assert text.replace("\n", "").isprintable()


def test_report_on_lerobot(tmp_path, capsys):
    write_lerobot(tmp_path, robot_episodes())
    out = inspect(capsys, tmp_path, "--episodes", 0, "2:4", "--size", 8, 12)[1]
    assert {
        "format lerobot, 1 folder",
        "steps 39",
        "splits test, train",
        "tasks 2, such as 'push'",
        "observation.images.cam uint8 (8, 12, 3) HWC image 11.2 kB",
    } <= set(out.splitlines())
    assert "steps 26" in inspect(capsys, tmp_path, "--episodes", "test")[1]


def test_convert_writes_what_read_gives_and_nothing_else(tmp_path, capsys):
    source, target = write_lerobot(tmp_path / "source", robot_episodes()), tmp_path / "out/a"
    command = [
        "convert",
        str(source),
        str(target),
        "--size",
        "4",
        "6",
        "--keys",
        "observation.images",
    ]
    assert main(command) == 0
    buffer, wanted = Buffer.load(target, mmap=True), read(source, size=(4, 6), keys=command[-1:])
    assert_episodes([stored(buffer)], [stored(wanted)])
    assert buffer.fields["observation.images.cam"].shape == (4, 6, 3)
    assert buffer.extra == {"tasks": ["push", "öffnen"]}
    assert main(command) == 1 and "exists already" in capsys.readouterr().err
    next(source.rglob("*.mp4")).write_bytes(b"damaged")
    assert main([*command[:2], str(target.with_name("b"))]) == 1
    assert list(target.parent.iterdir()) == [target]


def test_a_converted_dataset_opens_unverified_without_its_frames_being_read(tmp_path):
    source, target = tmp_path / "source", tmp_path / "converted"
    source.mkdir()
    write_exorl(source, rollouts(frame=(3, 32, 32)))
    assert main(["convert", str(source), str(target)]) == 0
    wanted = stored(read(source))
    assert_episodes([stored(Buffer.load(target, mmap=True, verify=False))], [wanted])

    frames = max(target.iterdir(), key=lambda path: path.stat().st_size)
    content = bytearray(frames.read_bytes())
    content[len(content) // 2] ^= 1
    frames.write_bytes(content)
    unverified = stored(Buffer.load(target, mmap=True, verify=False))
    assert np.count_nonzero(unverified["obs"] != wanted["obs"]) == 1
    with pytest.raises(FormatError, match=frames.name):
        Buffer.load(target, mmap=True)
