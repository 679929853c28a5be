import io
import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, int4, uint4
from safetensors.numpy import save, save_file

from tpusim import host
from tpusim.errors import Error
from tpusim.io.inputs import find_input, named_format

VALUES = np.array([[1, -2, 3], [4, 0, -6]], np.float32)  # exact in every format


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(spec, dtype=None, position=0):
    return find_input(spec, position, dtype and named_format(dtype)).load()


def assert_reads(spec, expected_dtype, dtype=None):
    array = load(spec, dtype).array
    assert array.dtype == expected_dtype
    assert array.flags.c_contiguous
    assert array.astype(np.float32).tolist() == VALUES.tolist()


def saved(saver, *args, **kwargs):
    stream = io.BytesIO()
    saver(stream, *args, **kwargs)
    return stream.getvalue()


def npy_header(descr, shape):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


def safetensors_header(**entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def zipped(name, data):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(name, data)
    return stream.getvalue()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("saver", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        *((dtype, np.float32) for dtype in ("<f4", ">f4", "<f8", ">f8")),
        *((dtype, np.int32) for dtype in ("<i4", ">i8")),
        *((order + kind, kind) for order in "<>" for kind in ("f2", "i2")),
        *((dtype, dtype) for dtype in (np.int8, bfloat16, float8_e5m2)),
    ],
)
def test_what_numpy_saves_reads_alike(saver, order, stored, expected):
    Path("a").write_bytes(saved(saver, VALUES.astype(stored, order=order)))
    assert_reads("a", expected)


def test_big_endian_bf16():
    bits = VALUES.astype(bfloat16).view(np.uint16).astype(">u2")
    Path("a.npy").write_bytes(npy_header(">V2", (2, 3)) + bits.tobytes())
    assert_reads("a.npy", bfloat16)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version(version):
    Path("a.npy").write_bytes(saved(np.lib.format.write_array, VALUES, version))
    assert_reads("a.npy", np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, bfloat16, float8_e4m3fn, float8_e5m2])
def test_safetensors_keep_their_format(dtype):
    tensors = {"before": np.ones(5), "w": VALUES.astype(dtype), "z": np.ones(3, np.int8)}
    save_file(tensors, "m.safetensors", metadata={"format": "pt"})
    assert_reads("m.safetensors:w", dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.int16, np.uint16, np.uint32])
def test_safetensors_keep_their_own_type(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    save_file({"w": array}, "m.safetensors")
    np.testing.assert_array_equal(find_input("m.safetensors").load().array, array, strict=True)


def test_fp4_in_safetensors_has_its_first_element_in_the_low_bits():
    header = json.dumps({"w": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}}).encode()
    Path("m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\x21\xf5")
    array = find_input("m.safetensors").load().array
    assert (array.dtype, array.astype(float).tolist()) == (float4_e2m1fn, [[0.5, 1], [3, -6]])


@pytest.mark.parametrize("dtype", [int4, uint4, float4_e2m1fn])
def test_unnamed_4_bit_arrays_take_their_format_from_the_user(dtype):
    np.save("a.npy", array := np.array([0, 1, -2, 6]).astype(dtype))
    np.save("b.npy", VALUES.astype(float8_e4m3fn))
    name = np.dtype(dtype).name
    np.testing.assert_array_equal(find_input(f"a.npy:{name}").load().array, array, strict=True)
    with pytest.raises(Error, match=r"it has a byte of 0x.., so it is not"):
        find_input(f"b.npy:{name}").load()


@pytest.mark.parametrize(("name", "into"), [("f16", "inf"), ("e4m3b11", "NaN"), ("e2m1", "±6")])
def test_a_cast_says_what_an_overflow_becomes(name, into):
    np.save("a.npy", np.float32([1, 1e6, -6]))
    assert f"turns 1 of 3 values into {into};" in find_input(f"a.npy:{name}").load().warning


def test_unnamed_fp8_takes_its_format_from_the_user():
    np.save("a.npy", VALUES.astype(float8_e4m3fn))
    np.savez("a.npz", w=VALUES.astype(float8_e4m3fn))
    for spec in ("a.npy:e4m3", "a.npz:w:E4M3", "a.npz:e4m3"):
        assert_reads(spec, float8_e4m3fn, dtype="e5m2")
    assert_reads("a.npy", float8_e4m3fn, dtype="e4m3")
    for spec, dtype in [("a.npy", None), ("a.npy", "bf16"), ("a.npz:w:int8", "e4m3")]:
        with pytest.raises(Error, match=":e4m3 or :e5m2"):
            load(spec, dtype)


def test_colons_and_capitals_in_paths_and_keys():
    Path("12:30").mkdir()
    Path("12:30/A:B.NPZ").write_bytes(saved(np.savez, **{"dense/w:0": VALUES, "bf16": VALUES}))
    assert_reads("12:30/A:B.NPZ:dense/w:0", np.float32)
    assert_reads("12:30/A:B.NPZ:dense/w:0:bf16", bfloat16)
    assert_reads("12:30/A:B.NPZ:bf16", np.float32)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("two.npz", "add :KEY.*weight, bias"),
        ("two.npz:bf16", "add :KEY"),
        ("two.npz:wieght", "no key 'wieght'; did you mean 'weight'"),
        ("two.npz:wieght:bf16", "no key 'wieght'"),
        ("two.npz:weight:bf61", "no dtype 'bf61'; did you mean 'bf16'"),
        ("one.safetensors:b", "no key 'b'"),  # NumPy would take "b" for int8
        ("a.npy:weight", "has no keys"),
        ("gone.npz:key", "no such file"),
        ("12by12", "like 1024x768"),
        ("", "no such file"),
        (".", "a folder"),
        ("0x4", "empty"),
        ("4x4:float64", "no dtype 'float64'"),
        ("4x4:f8", "no dtype 'f8'"),
        ("x".join("1" * 70), "70 dimensions"),
        ("99999999x99999999", "needs .* of memory"),
        (f"{10**25}x2", "64 bits"),
    ],
)
def test_bad_specs(spec, message):
    np.save("a.npy", VALUES)
    np.savez("two.npz", weight=VALUES, bias=VALUES)
    save_file({"w": VALUES}, "one.safetensors")
    with pytest.raises(Error, match=message):
        load(spec)


def tensor(dtype="F32", shape=(1,), data_offsets=(0, 4)):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": data_offsets}
    return safetensors_header(w=entry) + bytes(4)


BAD_FILES = [
    (b"", "file is empty"),
    (b"1,2\n3,4\n", "not a .npy"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    (pickle.dumps(VALUES), "a pickle"),
    (zipped("model/data.pkl", b""), "PyTorch"),
    (zipped("a.npy", b"not an array"), "damaged"),
    (saved(np.savez), "no arrays"),
    (saved(np.save, np.array([{}])), "pickled Python objects"),
    (saved(np.savez, np.array([{}])), "pickled Python objects"),
    (saved(np.save, np.array(["a"])), "holds text"),
    (saved(np.save, np.array([1j])), "complex"),
    (saved(np.save, np.zeros(2, "f4,f4")), "records"),
    (saved(np.save, np.zeros((0, 3))), "array is empty"),
    (npy_header("<f4", (10**6, 10**6)), "cut off"),
    (npy_header("<f4", (-1, 2)), "damaged"),
    (npy_header("nonsense", (1,)), "damaged"),
    (zipped("a.npy", npy_header("<f4", (10**6, 10**6))), "cut off"),
    (safetensors_header(w=3), "damaged"),
    (tensor(dtype="F6_E2M3"), "'F6_E2M3' values"),
    (tensor(shape=(2,)), "disagree"),
    (tensor(data_offsets=(-4, 0)), "damaged"),
    (tensor(shape=(10**12,), data_offsets=(0, 4 * 10**12)), "cut off"),
]


@pytest.mark.parametrize(("content", "message"), BAD_FILES, ids=[why for _, why in BAD_FILES])
def test_bad_files_are_refused_from_the_header(content, message):
    Path("a.npy").write_bytes(content)
    with pytest.raises(Error, match=rf"^a\.npy: .*{message}.*\Z"):
        find_input("a.npy")


GOOD_FILES = {
    "npy": saved(np.save, VALUES),
    "npz": saved(np.savez, VALUES),
    "compressed": saved(np.savez_compressed, VALUES),
    "safetensors": save({"w": VALUES}),
}


@pytest.mark.parametrize("kind", GOOD_FILES)
def test_a_file_cut_anywhere_is_refused(kind):
    for length in range(len(GOOD_FILES[kind])):
        Path("a").write_bytes(GOOD_FILES[kind][:length])
        with pytest.raises(Error, match="cut off" if length > 8 else "^a: "):
            load("a")


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[pytest.mark.slow] * (x == "npz")) for x in GOOD_FILES]
)
def test_a_damaged_byte_raises_nothing_but_one_line(kind):
    messages = []
    for position in range(len(GOOD_FILES[kind])):
        for flip in (0x01, 0x0C, 0xFF):
            content = bytearray(GOOD_FILES[kind])
            content[position] ^= flip
            Path("a").write_bytes(content)
            try:
                load("a")
            except Error as error:
                messages.append(str(error))
    assert messages
    assert not any("\n" in message for message in messages)


def test_only_what_is_asked_for_is_read():
    save_file({"big": np.zeros(1 << 21), "w": VALUES}, "m.safetensors")
    tracemalloc.start()
    try:
        assert find_input("m.safetensors:big").shape == (1 << 21,)
        assert find_input("9000x9000x9000").shape == (9000, 9000, 9000)
        assert_reads("m.safetensors:w", np.float32)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_larger_than_memory_is_refused(monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda: 1 << 26)
    np.lib.format.open_memmap("a.npy", "w+", np.float32, (1 << 25,))
    with pytest.raises(Error, match=r"a\.npy: .* of memory"):
        load("a.npy")


def test_random_data_repeats_and_differs_by_position():
    first, again, second = (load("64x32", position=position).array for position in (0, 0, 1))
    assert (first.shape, first.dtype) == ((64, 32), bfloat16)
    assert first.tobytes() == again.tobytes() != second.tobytes()
    assert load("4X4:e4m3", "f32").array.dtype == float8_e4m3fn
    integers = load("64×64", "int8").array
    assert (integers.dtype, integers.min(), integers.max()) == (np.int8, -128, 127)


def test_the_cast_is_the_machines_and_keeps_the_original():
    values = [1 + 2**-8, 1 + 3 * 2**-8, 1e-40]  # two ties, and a subnormal
    np.save("a.npy", values)
    loaded = load("a.npy", "bf16")
    assert loaded.array.astype(np.float64).tolist() == [1, 1 + 2**-6, 0]
    assert loaded.original.tolist() == values
    assert loaded.warning is None


def test_whole_floats_become_int8():
    np.save("a.npy", np.asfortranarray(VALUES))
    assert_reads("a.npy", np.int8, dtype="int8")


@pytest.mark.parametrize("value", [0.5, 128.0, -129, np.nan, np.inf])
def test_other_values_must_be_quantised(value):
    np.save("a.npy", [-128, 127, value])
    with pytest.raises(Error, match=f"not {value:g}; quantise"):
        load("a.npy", "int8")


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows", "becomes"),
    [("e4m3", 464, 465, "NaN"), ("e5m2", 61439, 61440, "inf"), (None, 3e38, 1e39, "inf")],
)
def test_overflow_is_counted(dtype, fits, overflows, becomes):
    np.save("a.npy", [fits, overflows, np.inf, np.nan])
    assert f"1 of 4 values into {becomes}" in load("a.npy", dtype).warning


def write_index(shards):
    index = {"metadata": {"total_size": 48}, "weight_map": shards}
    Path("model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def test_a_sharded_checkpoint_is_read_from_the_shard_that_has_the_key():
    save_file({"h.0": VALUES}, "model-1.safetensors")
    write_index({"h.0": "model-1.safetensors", "h.1": "model-2.safetensors"})
    assert_reads("model.safetensors.index.json:h.0", np.float32)
    assert_reads("model.safetensors.index.json:h.0:bf16", bfloat16)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({"h.1": "a.safetensors"}, "no key 'h.0'; did you mean 'h.1'"),
        ({"h.0": "b.safetensors"}, "shard b.safetensors, which is missing"),
        ({"h.0": "a.safetensors"}, "its shard a.safetensors: it has no key 'h.0'"),
        ({"h.0": "../a.safetensors"}, "is not in its folder"),
        ({"h.0": 3}, "does not name files"),
    ],
)
def test_a_bad_index_is_named(shards, message):
    save_file({"other": VALUES}, "a.safetensors")
    write_index(shards)
    with pytest.raises(Error, match=message):
        load("model.safetensors.index.json:h.0")
