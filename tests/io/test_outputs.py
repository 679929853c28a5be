import numpy as np
import pytest
from safetensors import safe_open

from tpusim.errors import Error
from tpusim.io.inputs import find_input
from tpusim.io.outputs import require_writable, save_outputs
from tpusim.numerics.formats import BOOL, E2M1, FORMATS


def any_bits(fmt):
    """Not contiguous, and with NaNs and subnormals among the values."""
    most = 2 if fmt is BOOL else 16 if fmt.bits == 4 else 256
    raw = np.random.default_rng(0).integers(0, most, (32, 64), np.uint8)
    return raw.view(fmt.dtype).T


def assert_reads_back(spec, expected):
    array = find_input(spec).load().array
    assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
    assert array.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["y.npy", "y.npz", "y.safetensors", "Y.NPY"])
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_format_reads_back(tmp_path, name, fmt):
    save_outputs(tmp_path / name, any_bits(fmt))
    assert_reads_back(str(tmp_path / name), any_bits(fmt))
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["y.npz", "y.safetensors"])
def test_several_outputs_read_back(tmp_path, name):
    arrays = (*map(any_bits, FORMATS), np.array(2, np.float32))
    save_outputs(tmp_path / name, arrays)
    for index, array in enumerate(arrays):
        assert_reads_back(f"{tmp_path / name}:output{index}", array)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_numpy_opens_every_npy(tmp_path, fmt):
    save_outputs(tmp_path / "y.npy", any_bits(fmt))
    assert np.load(tmp_path / "y.npy").view(fmt.dtype).tobytes() == any_bits(fmt).tobytes()


def test_the_library_opens_every_safetensors(tmp_path):
    arrays = {fmt.name: any_bits(fmt) for fmt in FORMATS} | {"odd": any_bits(E2M1)[:3, :3]}
    save_outputs(tmp_path / "y.safetensors", arrays)
    with safe_open(tmp_path / "y.safetensors", "numpy") as file:
        assert file.get_slice("e2m1").get_dtype() == "F4"
        for name in ("f32", "f16", "uint32", "int16", "int4", "uint4", "bool"):
            ours, theirs = (x.astype(np.float32) for x in (arrays[name], file.get_tensor(name)))
            np.testing.assert_array_equal(ours, theirs)
    assert_reads_back(f"{tmp_path / 'y.safetensors'}:odd", arrays["odd"])


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "y.npy").write_text("old")
    with pytest.raises(Error, match=r"not 2; use \.npz"):
        save_outputs(tmp_path / "y.npy", (np.ones(1), np.ones(1)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_link_and_the_permissions_survive(tmp_path):
    (tmp_path / "real.npy").touch(mode=0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    save_outputs(tmp_path / "link.npy", np.ones(1))
    assert np.load(tmp_path / "real.npy").tolist() == [1]
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("y.csv", "end its name with"),
        ("gone/y.npy", "no folder"),
        ("folder.npy", "is a folder"),
        ("y" * 300 + ".npy", "too long"),
    ],
)
def test_bad_destinations(tmp_path, name, message):
    (tmp_path / "folder.npy").mkdir()
    with pytest.raises(Error, match=message):
        require_writable(tmp_path / name)


def test_asking_leaves_nothing_behind(tmp_path):
    require_writable(tmp_path / "y.npy")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["y.npz", "y.safetensors"])
def test_dicts_and_nested_outputs_are_saved_by_name(tmp_path, name):
    x = np.arange(3, dtype=np.float32)
    save_outputs(tmp_path / name, {"file": x, "grads": (x + 1, {"w": x + 2}), "state": None})
    for key, expected in {"file": x, "grads.0": x + 1, "grads.1.w": x + 2}.items():
        assert_reads_back(f"{tmp_path / name}:{key}", expected)
    with pytest.raises(Error, match=r"two outputs would be named 'a\.0'"):
        save_outputs(tmp_path / name, {"a": [x], "a.0": x})
