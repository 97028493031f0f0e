"""Input files as people save them."""

import pickle
import unicodedata
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import opdock as od
from support import command, graphs

X, IDS = graphs.normal(2, 3), np.array([2, 0])
NAME = "entrée/x=0:1"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = graphs.model_from(
        "(float[n, 3] x, int64[k] ids) => (float[n, k] y) { y = Gather<axis=1>(x, ids) }"
    )
    proto.graph.input[0].name = proto.graph.node[0].input[0] = NAME
    onnx.save(proto, "my model.onnx")
    np.save("ids.npy", IDS)


def result(*inputs, model="my model.onnx"):
    command("run", model, *(f"--input={each}" for each in inputs), "--output", "out put.npz")
    return dict(np.load("out put.npz"))


@pytest.mark.parametrize("saved", [X, np.asfortranarray(X), X.astype(">f4")], ids=["plain", "fortran", "big"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.filterwarnings("error")
def test_any_layout_of_an_npy(saved, form):
    np.save("a b=c.npy", saved)
    assert (result(f"{unicodedata.normalize(form, NAME)}=a b=c.npy", "ids.npy")["y"] == X[:, IDS]).all()


def test_an_npz_gives_inputs_by_name():
    np.savez_compressed("all.npz", **{NAME: X, "ids": IDS})
    np.savez("one.npz", X)
    for inputs in (["all.npz"], [f"{NAME}=one.npz", "ids=all.npz"]):
        assert (result(*inputs)["y"] == X[:, IDS]).all()


def test_a_pb_goes_by_its_own_name_or_its_number():
    onnx.save_tensor(numpy_helper.from_array(X, NAME), "named.pb")
    onnx.save_tensor(numpy_helper.from_array(IDS), "input_1.pb")
    assert (result("named.pb", "input_1.pb")["y"] == X[:, IDS]).all()
    onnx.save_tensor(numpy_helper.from_array(X, NAME), "input_1.pb")
    assert (result("input_1.pb", "ids.npy")["y"] == X[:, IDS]).all()


def test_wider_and_narrower_types_are_converted_aloud_unless_a_value_does_not_fit():
    np.savez("all.npz", **{NAME: X.astype(np.float64), "ids": IDS.astype(np.int32)})
    with pytest.warns(UserWarning, match="converted") as said:
        assert (result("all.npz")["y"] == X[:, IDS]).all()
    assert len(said) == 2
    np.savez("all.npz", **{NAME: np.full((1, 3), 1e300), "ids": IDS})
    with pytest.raises(od.ArgumentError, match=r"1e\+300 at \[0, 0\], which does not fit"):
        result("all.npz")


def write_boastful(file):
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**44,)})


def write_boastful_archive(file):
    with zipfile.ZipFile(file, "w") as archive, archive.open("ids.npy", "w") as member:
        write_boastful(member)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("x.npy", lambda file: pickle.dump(IDS, file), "a pickle, which is never run; save the array"),
        ("x.npy", lambda file: np.save(file, np.array([{}])), "as a pickle"),
        ("x.npz", lambda file: np.savez(file, np.array([{}])), "as a pickle"),
        ("x.npy", lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        ("x.npy", write_boastful, "cut short"),
        ("x.npz", write_boastful_archive, "more memory than there is"),
        ("x.npz", lambda file: file.write(b"PK\x03\x04 and no more"), "cut short"),
        ("x.pb", lambda file: file.write(b"\xff\xff"), "cut short"),
        ("x.pb", lambda file: None, "no TensorProto"),
    ],
)
def test_a_bad_file_is_named_and_leaves_the_output_whole(name, write, cause, tmp_path):
    np.save("good.npy", X)
    before = result(f"{NAME}=good.npy", "ids.npy")
    with (tmp_path / name).open("wb") as file:
        write(file)
    with pytest.raises(od.ArgumentError, match=f"{name}.*{cause}"):
        result(f"{NAME}=good.npy", f"ids={name}")
    assert (np.load("out put.npz")["y"] == before["y"]).all()


def test_seeded_inputs_follow_the_options():
    def run(*options):
        command("run", "my model.onnx", *options, "--output", "y.npz")
        return np.load("y.npz")["y"]

    assert run().shape == (1, 1)
    assert run("--dim", "n=4", "--shape", "ids=7").shape == (4, 7)
    assert (run("--seed", "1") == run("--seed", "1")).all()
    assert (run("--seed", "1") != run()).any()
    with pytest.raises(od.ArgumentError, match=r"'batch'.*k, n"):
        run("--dim", "batch=4")
    with pytest.raises(od.ArgumentError, match="not both"):
        run("--dim", "n=4", "--input", "ids.npy")


def test_host_values_go_in_and_come_out():
    text = """(bfloat16[2] x, string[1] words, seq(float[1]) items)
    => (bfloat16[2] y, string[1] same, seq(float[1]) all)
    { y = Neg(x)  same = Identity(words)  all = Identity(items) }"""
    onnx.save(graphs.model_from(text), "host.onnx")
    np.savez("in.npz", x=np.array([1, 2], ml_dtypes.bfloat16), words=["é"])
    with open("items.pb", "wb") as file:  # noqa: PTH123
        file.write(numpy_helper.from_list([np.float32([3]), np.float32([4])]).SerializeToString())
    got = {name: array.tolist() for name, array in result("in.npz", "items.pb", model="host.onnx").items()}
    assert got == {"y": [-1, -2], "same": ["é"], "all/0": [3], "all/1": [4]}
    np.savez("items.npz", **{"items/0": np.float32([3]), "items/1": np.float32([4])})
    assert result("in.npz", "items.npz", model="host.onnx")["all/1"] == 4
    onnx.save_tensor(numpy_helper.from_array(np.float32([3]), "items"), "items.pb")
    with pytest.raises(od.ArgumentError, match="no SequenceProto"):
        result("in.npz", "items.pb", model="host.onnx")
