import errno
import hashlib
import json
import math
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from backstory.errors import InputError, RunError
from backstory.training import checkpoint
from backstory.training.checkpoint import DamagedCheckpointError, read_checkpoint, write_checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


def round_trip(path, value):
    write_checkpoint(path, {"value": value})
    return read_checkpoint(path)["value"]


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefdgFD", ">i4", ">f8"])
def test_arrays_of_every_dtype_and_layout_come_back_writable(path, dtype):
    cube = np.arange(24).reshape(2, 3, 4).astype(dtype)
    arrays = [
        cube,
        cube.T,
        cube[:, ::-2],
        cube[0, 0, ::2],
        cube[:0],
        cube[:, :0],
        cube[1, 1, 1, ...],
    ]
    arrays.append(np.broadcast_to(cube[0, 1], (3, 4)))
    for before, after in zip(arrays, round_trip(path, arrays), strict=True):
        assert isinstance(after, np.ndarray) and after.flags.writeable and after.flags.aligned
        assert (after.shape, after.dtype) == (before.shape, before.dtype.newbyteorder("<"))
        assert np.array_equal(after, before)
    with safe_open(path, "np") as file:
        assert len(file.keys()) == len(arrays)


def test_plain_values_and_awkward_keys(path):
    plain = {"": None, "dict": {"array": "x"}, "float": [True, -0.0, 0.1, 2**127 + 1], "é\n": {}}
    assert repr(round_trip(path, plain)) == repr(plain)
    assert round_trip(path, (1, (2, 3))) == [1, [2, 3]]
    assert repr(round_trip(path, [math.nan, math.inf, -math.inf])) == "[nan, inf, -inf]"
    scalars = [np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.True_]
    assert repr(round_trip(path, scalars)) == repr(scalars)
    twins = round_trip(path, {"a/b": np.array([1]), "a": {"b": np.array([2])}})
    assert (twins["a/b"][0], twins["a"]["b"][0]) == (1, 2)


def test_a_generator_goes_on_where_it_was(path):
    first, second = np.random.default_rng(1), np.random.default_rng(2)
    second.bit_generator.state = round_trip(path, first.bit_generator.state)
    assert first.random() == second.random()


@pytest.mark.parametrize("value", [object(), {1: 2}, np.array([None]), b"bytes"])
def test_what_cannot_be_stored_is_named(path, value):
    with pytest.raises(RunError, match="/env/0"):
        write_checkpoint(path, {"env": [value]})
    assert not list(path.parent.iterdir())


def test_the_safetensors_library_reads_it(path):
    write_checkpoint(path, {"flag": np.array([True]), "policy": {"w": np.eye(2, 3, 1).T}})
    with safe_open(path, "np") as file:
        assert file.get_tensor("/policy/w").tolist() == [[0, 0], [1, 0], [0, 1]]
        assert file.metadata()["format_version"] == "1"
        assert list(json.loads(file.metadata()["tree"])["dict"]) == ["flag", "policy"]


def test_a_replay_is_neither_copied_to_save_nor_loaded_unless_asked_for(path):
    frames = np.arange(8_000_000, dtype=np.float32).reshape(2, 2000, 2000)
    tracemalloc.start()
    try:
        write_checkpoint(path, {"replay": [frames, frames[:, :, ::-2]], "policy": 7})
        assert read_checkpoint(path, only={"policy", "absent"}) == {"policy": 7}
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4e6
    whole, strided = read_checkpoint(path)["replay"]
    assert np.array_equal(whole, frames) and np.array_equal(strided, frames[:, :, ::-2])


def test_every_altered_byte_and_every_truncation_is_damage(path):
    write_checkpoint(path, {"policy": 1, "replay": np.arange(3)})
    good = path.read_bytes()
    altered = [good[:i] + bytes([good[i] ^ 2]) + good[i + 1 :] for i in range(len(good))]
    for data in [*altered, *(good[:i] for i in range(len(good))), good + b"\0"]:
        path.write_bytes(data)
        with pytest.raises(DamagedCheckpointError, match="damaged"):
            read_checkpoint(path, only=["policy"])


@pytest.mark.parametrize("edit", [(b"<i8", b"|O8"), (b"[3]", b"[9]"), (b"array", b"class")])
def test_a_right_checksum_does_not_excuse_wrong_content(path, edit):
    write_checkpoint(path, {"a": np.arange(3, dtype=np.int64)})
    with safe_open(path, "np") as file:
        digest = file.metadata()["sha256"].encode()
    data = path.read_bytes().replace(*edit).replace(digest, b"0" * 64)
    path.write_bytes(data.replace(b"0" * 64, hashlib.sha256(data).hexdigest().encode()))
    with pytest.raises(DamagedCheckpointError, match="malformed"):
        read_checkpoint(path)


def test_missing_and_foreign_files(path):
    with pytest.raises(InputError, match=r"a\.ckpt: No such file"):
        read_checkpoint(path)
    path.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(InputError, match="not a Backstory checkpoint"):
        read_checkpoint(path)
    save_file({"w": np.zeros(2)}, path)
    with pytest.raises(InputError, match="not a Backstory checkpoint"):
        read_checkpoint(path)


def test_a_newer_format_is_not_damage(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 2)
        write_checkpoint(path, {})
    with pytest.raises(InputError, match="newer format version 2") as caught:
        read_checkpoint(path)
    assert not isinstance(caught.value, DamagedCheckpointError)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), RunError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_at_the_last_moment_leaves_the_previous_file(path, monkeypatch, failure, raised):
    def fail(descriptor):
        raise failure

    write_checkpoint(path, {"n": 1})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        write_checkpoint(path, {"n": 2})
    assert read_checkpoint(path) == {"n": 1}
    assert list(path.parent.iterdir()) == [path]
