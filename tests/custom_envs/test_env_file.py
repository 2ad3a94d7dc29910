import json
import struct

import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat

from custom_envs import LQRdEnv, env_file, read_env_file

CLEAN = {"A": [[0, 1], [-2, -3]], "B": [0, 1], "Q": [1, 2], "R": 0.5, "x0_mean": [1, -1]}
CLEAN |= {"dt": 0.1, "state_dim": 2, "exploration": "merged", "observe_time": True}
TOML = "# Länge in m\n" + "".join(f"{key} = {json.dumps(x)}\n" for key, x in CLEAN.items())


def described(keywords):
    env = LQRdEnv(**keywords)
    names = (*CLEAN, "Sigma", "Qf", "u_max", "steps")
    return {name: np.asarray(getattr(env, name)).tolist() for name in names}


@pytest.fixture
def saved(tmp_path):
    """Writes bytes, or keywords in the format of the suffix, and reads the file back."""

    def save(suffix, content, **options):
        file = tmp_path / f"my problem{suffix}"
        if isinstance(content, bytes):
            file.write_bytes(content)
        elif suffix == ".mat":
            savemat(file, content, **options)
        elif suffix == ".npz":
            np.savez_compressed(file, **content)
        else:
            file.write_text(json.dumps(content))
        return read_env_file(file)

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("suffix", "text"), [(".JSON", json.dumps(CLEAN, indent=2)), (".toml", TOML)]
)
def test_text_as_editors_save_it(saved, suffix, text, newline, encoding):
    assert saved(suffix, text.replace("\n", newline).encode(encoding)) == CLEAN


@pytest.mark.parametrize("suffix", [".npz", ".json"])
def test_a_start_may_be_a_column_in_any_format(saved, suffix):
    assert saved(suffix, CLEAN) == saved(suffix, CLEAN | {"x0_mean": [[1], [-1]]}) == CLEAN


@pytest.mark.parametrize("oned_as", ["row", "column"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"state_dim": 2.0, "B": [0.0, 1.0]},
        {"A": np.int8(CLEAN["A"]), "Q": np.uint16([1, 2]), "R": np.float32(0.5)},
        {"A": sparse.csc_array(np.array(CLEAN["A"], float)), "Q": np.diag([1, 2])},
    ],
)
def test_matlab_gives_the_same_env(saved, changes, oned_as):
    keywords = saved(".mat", CLEAN | changes, oned_as=oned_as, do_compression=True)
    assert described(keywords) == described(CLEAN)
    assert json.loads(json.dumps(keywords)) == keywords


def test_matlabs_row_B_with_one_state_is_several_actions(saved):
    env = LQRdEnv(**saved(".mat", {"A": -1, "B": [[1, 2]], "R": [3, 4], "u_max": np.inf}))
    assert (env.B.tolist(), env.R.tolist()) == ([[1, 2]], [[3, 0], [0, 4]])
    assert env.u_max == np.inf


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".yaml", b"A: 1", "must end in one of .json, .toml, .npz, .mat"),
        (".toml", b"", "empty"),
        (".json", b'{"A": 1,\n}', "line"),
        (".json", b"[1, 2]", "JSON object"),
        (".json", b'{"A": 1, "A": 2}', "'A' is given twice"),
        (".json", b"[" * 100_000, "cannot read it as .json"),
        (".json", {"A": [[1, 2], [3]]}, "A is ragged"),
        (".json", {"A": np.eye(2).tolist(), "Q": [1, 2, 3]}, "Q has size 3, but A has 2"),
        (".json", {"R": "0,5"}, "R must hold real numbers"),
        (".toml", b"dt = 0,02", "line 1"),
        (".toml", 'exploration = "weiß"'.encode("cp1252"), "save the file as UTF-8"),
        (".npz", {"B": [1j, 0]}, "B must hold real numbers"),
        (".npz", {"A": np.array([[1, 2], [3]], dtype=object)}, "A is ragged"),
        (".npz", {"A": np.zeros((2, 2, 2))}, r"A has shape \(2, 2, 2\)"),
        (".npz", b"PK\x03\x04 cut short", "cannot read it as .npz"),
        (".mat", {"Q": [[1, 1j], [-1j, 1]]}, "Q must hold real numbers"),
        (".mat", {"Qf": np.zeros((0, 0))}, "Qf is empty"),
        (".mat", {"plant": {"A": 1}}, "plant is a struct.*'-struct', 'plant'"),
        (".mat", {"A": np.array([[1, 2], [3]], dtype=object)}, "A is a MATLAB cell"),
        (".mat", {"A": sparse.csc_array((10**6, 10**3))}, "A has shape .* limit"),
        (".mat", b"MATLAB 7.3 MAT-file".ljust(124) + struct.pack("<H", 0x200) + b"IM", "'-v7'"),
        (".mat", b"# Created by Octave\n# name: A\n# type: scalar\n1\n", "'-v7'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_message_that_names_the_cause(saved, suffix, content, message):
    with pytest.raises(ValueError, match=message):
        LQRdEnv(**saved(suffix, content))


def test_a_pickle_is_never_loaded(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    with pytest.raises(ValueError, match="A is ragged, or not a plain array"):
        saved(".npz", {"A": np.array(Trap())})
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("suffix", [".json", ".npz", ".mat"])
def test_the_size_limit_covers_what_a_file_unpacks_to(saved, suffix, monkeypatch):
    monkeypatch.setattr(env_file, "MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="more than the limit"):
        saved(suffix, {"A": np.zeros((100, 100)).tolist()}, do_compression=True)


def test_a_matlab_model_is_told_how_to_save_its_matrices(tmp_path):
    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    # MATLAB stores a classdef object as class 17: its name, "MCOS", its class, and a reference.
    reference = element(6, struct.pack("<II", 13, 0)) + element(5, struct.pack("<ii", 6, 1))
    reference += element(1, b"") + element(6, struct.pack("<6I", 0xDD000000, 2, 1, 1, 1, 1))
    names = b"".join(element(1, name) for name in (b"sys", b"MCOS", b"ss"))
    model = element(14, element(6, struct.pack("<II", 17, 0)) + names + element(14, reference))
    savemat(file := tmp_path / "plant.mat", {"Q": 1})
    file.write_bytes(file.read_bytes() + model)
    with pytest.raises(ValueError, match=r"MATLAB.*\[A, B\] = ssdata\(sys\); save\("):
        read_env_file(file)


def test_a_small_archive_of_huge_arrays_is_refused_before_they_become_lists(tmp_path):
    column = np.zeros((2**20, 1), bool)
    np.savez_compressed(file := tmp_path / "plant.npz", **{f"k{i}": column for i in range(30)})
    with pytest.raises(ValueError, match="'k0' is not among the allowed"):
        read_env_file(file, allowed=["A"])
    with pytest.raises(ValueError, match="31,457,280 entries"):
        read_env_file(file)
