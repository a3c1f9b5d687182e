"""Minari's three containers, as its own writer fills them."""

import dataclasses
import json

import numpy as np
import pytest

from dataset_truth import (
    assert_episodes,
    expected,
    rollouts,
    without,
)
from dataset_writers import (
    write_minari,
)
from gpubuf import FormatError
from gpubuf.datasets import read_episodes


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("frames", ["raw", "jpeg", "jpeg of one size", "grey jpeg"])
def test_minari_frames_match_minari(tmp_path, form, frames):
    from minari.dataset.minari_storage import MinariStorage

    truth = rollouts((3, 2), frame=(32, 40) if "grey" in frames else (32, 40, 3))
    if "one size" in frames:
        truth = [dataclasses.replace(r, obs=r.obs[:1].repeat(len(r.obs), 0)) for r in truth]
    write_minari(tmp_path, truth, form, jpeg_encoding=frames != "raw")
    theirs = MinariStorage.read(tmp_path / "data").get_episodes([0, 1])
    wanted = [
        expected(r) | {"obs": np.reshape(e["observations"], (len(r.obs), 32, 40, -1))}
        for r, e in zip(truth, theirs, strict=True)
    ]
    path = tmp_path / "data/metadata.json"  # older releases do not say whether they encode
    path.write_text(json.dumps(without(json.loads(path.read_text()), "jpeg_encoding")))
    assert_episodes(read_episodes(tmp_path), wanted)
    if form == "hdf5":
        path.unlink()
        assert_episodes(read_episodes(tmp_path), wanted)


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
def test_minari_nested_spaces_text_and_infos(tmp_path, form):
    from gymnasium import spaces

    def observe(r):
        pair = (r.obs.reshape(-1, 3, 1), np.arange(len(r.obs)))
        return {"goal": r.obs, "pair": pair, "mission": ["go"] * len(r.obs)}

    pair = spaces.Tuple([spaces.Box(0, 1, (3, 1)), spaces.Discrete(9)])
    space = spaces.Dict(goal=spaces.Box(0, 1, (3,)), pair=pair, mission=spaces.Text(5))
    truth = rollouts((3,))
    write_minari(tmp_path, truth, form, space, observe)
    wanted = without(expected(truth[0]), "obs")
    nested = {"goal": truth[0].obs, "pair/0": truth[0].obs[..., None], "pair/1": np.arange(4)}
    with pytest.warns(UserWarning, match="mission"):
        assert_episodes(read_episodes(tmp_path), [wanted | nested])
    grid = {"infos/grid": np.arange(16).reshape(4, 2, 2)}
    assert_episodes(read_episodes(tmp_path, keys=["infos"]), [wanted | grid])
    with pytest.raises(FormatError, match=r"mission.*not an array of numbers"):
        read_episodes(tmp_path, keys=["mission"])


@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_minari_episode_in_several_record_batches(tmp_path, form):
    truth = rollouts((40_000,))
    assert_episodes(read_episodes(write_minari(tmp_path, truth, form)), map(expected, truth))
