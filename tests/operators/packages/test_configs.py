"""Selection from configs, and `opdock inspect`, on files that opdock did not write."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from opdock.kernels import KernelStore
from support import command

SAMPLES = Path(__file__).parent / "samples"
CASES = json.loads((SAMPLES / "cases.json").read_text())["cases"]
FILES = sorted(SAMPLES.glob("*/*.json"))


def written(slot):
    tensors = slot if isinstance(slot, list) else [slot]
    return "none" if slot is None else "+".join(f"{t['dtype']}{t['shape']}:{t['format']}" for t in tensors)


def explained(config, call):
    names = [attr["name"] for attr in json.loads(config.read_bytes())["binList"][-1].get("attrs", [])]
    options = [
        *(f"--{side}={written(slot)}" for side in ("input", "output") for slot in call[f"{side}s"]),
        *(f"--attr={name}={json.dumps(value)}" for name, value in zip(names, call["attrs"], strict=True)),
        *([f"--key-text={call['key_text']}"] if "key_text" in call else []),
        *["--deterministic"] * call["deterministic"],
    ]
    return json.loads(command("explain", config, "--json", "--mode", call["impl_mode"], *options))


def test_all_the_samples_are_there():
    assert (len(CASES), len(FILES)) == (26, 13)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    answer = explained(SAMPLES / case["config"], case)
    assert answer["chosen"] == case["expect"]
    if case["expect"] is None:
        alone = {
            each["mismatches"][0]["field"] for each in answer["candidates"] if len(each["mismatches"]) == 1
        }
        assert alone == {case["mismatch"]}
        assert "561000" in answer["outcome"]


MODES = ["high_precision", "high_performance", "keep_fp16"]
SIZES = {"float16": 2, "int16": 2, "float32": 4}
TENSORS = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(list(SIZES)),
        "format": st.sampled_from(["ND", "ND", "NCHW"]),
        "shape": st.sampled_from([[1], [1, 1]]),
    }
)
ENTRIES = st.fixed_dictionaries(
    {
        "x": TENSORS,
        "by_size": st.booleans(),
        "weight": st.sampled_from([0.1, 0.5]),
        "modes": st.lists(st.sampled_from(MODES), min_size=1, max_size=2),
        "deterministic": st.sampled_from(["true", "false", "ignore", "ignore"]),
    }
)


def first_fit(entries, x, weight, mode, deterministic):
    """The rules, applied to one entry after another."""
    modes = {mode for entry in entries for mode in entry["modes"]}
    mode = mode if mode in modes else "high_precision" if "high_precision" in modes else "high_performance"
    format = x["format"] if any(entry["x"]["format"] == x["format"] for entry in entries) else "ND"
    for number, entry in enumerate(entries):
        theirs = entry["x"]
        if (
            mode in entry["modes"]
            and entry["deterministic"] in ("ignore", str(deterministic).lower())
            and (
                SIZES[theirs["dtype"]] == SIZES[x["dtype"]]
                if entry["by_size"]
                else theirs["dtype"] == x["dtype"]
            )
            and theirs["format"] == format
            and (theirs["shape"] == x["shape"] or len({len(e["x"]["shape"]) for e in entries}) == 1)
            and (
                np.float32(entry["weight"]) == np.float32(weight) or len({e["weight"] for e in entries}) == 1
            )
        ):
            return f"{number}.json"
    return None


@given(
    st.lists(ENTRIES, min_size=1, max_size=30),
    TENSORS,
    st.sampled_from([0.1, 0.10000000149, 0.5]),
    st.sampled_from(["default", *MODES]),
    st.booleans(),
)
def test_the_index_agrees_with_a_scan(tmp_path, entries, x, weight, mode, deterministic):
    bin_list = [
        {
            "inputs": [entry["x"] | ({"dtype_match_mode": "DtypeByte"} if entry["by_size"] else {})],
            "attrs": [{"name": "weight", "value": entry["weight"]}],
            "implMode": ",".join(entry["modes"]),
            "deterministic": entry["deterministic"],
            "binInfo": {"jsonFilePath": f"{number}.json"},
        }
        for number, entry in enumerate(entries)
    ]
    (config := tmp_path / "op.json").write_text(json.dumps({"binList": bin_list}))
    call = {
        "inputs": [x],
        "outputs": [],
        "attrs": [weight],
        "impl_mode": mode,
        "deterministic": deterministic,
    }
    answer = explained(config, call)
    assert answer["chosen"] == first_fit(entries, x, weight, mode, deterministic)
    assert answer["chosen"] == next(
        (each["name"] for each in answer["candidates"] if not each["mismatches"]), None
    )


def chosen_of(path, inputs, *given):
    entries = [{"inputs": slots, "binInfo": {"jsonFilePath": f"{i}.json"}} for i, slots in enumerate(inputs)]
    path.write_text(json.dumps({"binList": entries}))
    return [
        json.loads(command("explain", path, "--json", *(f"--input={t}" for t in call.split())))["chosen"]
        for call in given
    ]


def test_the_lists_for_the_query_run_in_parallel(tmp_path):
    a = {"dtype": "int8", "dtypeForBinQuery": ["int8", "int16"]}
    b = {"dtype": "bool", "formatForBinQuery": ["ND", "FRACTAL_NZ"]}
    calls = "int8 bool", "int16 bool:FRACTAL_NZ", "int16 bool"
    assert chosen_of(tmp_path / "op.json", [[a, b]], *calls) == ["0.json", "0.json", None]


def test_the_last_dim_of_a_fractal_counts_for_trans_data_alone(tmp_path):
    inputs = [[{"dtype": "int8", "format": "FRACTAL_Z", "shape": [-1, -1, -1, last]}] for last in (16, 32)]
    found = [
        chosen_of(tmp_path / name, inputs, "int8[1,1,1,32]:FRACTAL_Z")
        for name in ("trans_data.json", "relu.json")
    ]
    assert found == [["1.json"], ["0.json"]]


def test_explain_in_words():
    options = "--input", "float16[4, 8]", "--input", "int8", "--output", "float16"
    lines = command("explain", SAMPLES / "config/scale_shift.json", *options).splitlines()
    assert [line.strip() for line in (*lines[:2], lines[-1])] == [
        "rejected ascend910b/scale_shift/ScaleShift_da5aa321_high_performance.json",
        "inputs[1].dtype is int8, but it takes float16",
        "no binary fits (status 561000)",
    ]


@pytest.mark.parametrize("sample", FILES, ids=lambda path: path.name)
def test_inspect_reads_any_sample_however_it_is_saved(sample, tmp_path):
    path, text, shown = tmp_path / sample.name, sample.read_text(), set()
    unknown = json.dumps({"$comment": "new", **json.loads(text)})
    for data in (
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        unknown.encode(),
    ):
        path.write_bytes(data)
        shown.add(command("inspect", path))
    (summary,) = shown
    assert summary.split()[0] == sample.parent.name
    assert "missing" in summary.splitlines()[-2]
    assert "format version is missing" in summary.splitlines()[-1]


def test_inspect_of_a_kernel_gives_its_keys_its_cleans_and_its_digest(tmp_path):
    summary = command("inspect", SAMPLES / "kernel/TileDotV3_5da85e31.json")
    assert "key 12345000000000000067: " in summary
    assert "key 58: TileDotV3_5da85e31_58; cleans argument 4 to -1" in summary
    assert "the magic BINARY_MAGIC_NOT_KNOWN is unknown" in command(
        "inspect", SAMPLES / "kernel/Blend2DGrad_52ab70ce.json"
    )
    path = Path(shutil.copy(SAMPLES / "kernel/RowNormV2_exact_96x320.json", tmp_path))
    path.with_suffix(".o").write_text(path.stem)
    assert "its digest matches" in command("inspect", path)
    path.with_suffix(".o").write_text("other")
    with pytest.raises(od.PackageError, match=r"96x320\.o has the sha256 digest"):
        command("inspect", path)


def test_inspect_of_a_foreign_store_keeps_its_names_from_the_terminal(tmp_path):
    (tmp_path / "store").write_bytes(bytes(KernelStore({"add\x1b[2J\n": b"12345"})))
    assert command("inspect", tmp_path / "store").splitlines()[1:] == [
        "note       the format version is missing, since it has no manifest; opdock cannot run from it",
        r"item       add\x1b[2J\n, 5 bytes",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ('{"binList": [\n{},]}', "not valid JSON.*line 2"),
        ('{"binList": [], "x": ' + "[" * 64 + "]" * 64 + "}", "more than 64 deep"),
        ("[" * 10**6, "more than 64 deep"),
        ('{"binList": [{"inputs": [{"shape": [1]}]}]}', r"binList\[0\]\.inputs\[0\].*dtype is missing"),
        ('{"binList": [{"deterministic": "maybe"}]}', "deterministic is 'maybe'"),
        (json.dumps({"binList": [{"inputs": [None] * 33}]}), "at most 32"),
        *(
            (json.dumps({"binList": [{"binInfo": {"jsonFilePath": path}}]}), cause)
            for path, cause in [
                ("../a.json", "leaves the"),
                ("/a.json", "leaves the"),
                ("a\0", "no file can"),
            ]
        ),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("name", ["inspect", "explain"])
def test_a_bad_config_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(od.PackageError, match=rf"bad\.json.*{message}"):
        command(name, tmp_path / "bad.json")


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(od.PackageError, match="the most is 67,108,864"):
        command("inspect", tmp_path / "huge.json")


JUNK = st.sampled_from([None, True, -1, 1e300, "", "x/y", "\ud800", [], [None], [[]], {}, {"a": {}}, 2**70])


# Fields that are read, with their JSON types, and fields that nothing reads. Null counts as absent.
TYPES = {
    **dict.fromkeys(["binList", "inputs", "outputs", "shape", "kernelList", "binaryList"], list),
    **dict.fromkeys(["dtype", "format", "kernelName", "binFileName", "binPath", "jsonFilePath"], str),
    **dict.fromkeys(["implMode", "magic", "sha256"], str),
    "binInfo": dict,
}
UNREAD = {"index", "opMode", "staticKey", "binFileSuffix", "params", "supportInfo", "compileInfo"}


def answers(path):
    """What `inspect` and `explain` print. Each is the error where the file is refused."""
    found = []
    for arguments in (["inspect"], ["explain", "--input", "float16[2]", "--json"]):
        try:
            found.append(command(*arguments, path))
        except od.PackageError as error:
            found.append(error)
    return found


@functools.cache
def summary_of(sample, copy):
    return command("inspect", shutil.copy(sample, copy))


@given(st.sampled_from(FILES), st.data())
def test_any_one_wrong_value_is_refused_by_name_or_leaves_the_rest_as_it_is(tmp_path, sample, data):
    path, keys = Path(shutil.copy(sample, tmp_path)), []
    document = node = json.loads(path.read_bytes())
    before = summary_of(sample, path)
    while True:
        keys.append(data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node)))))
        if not (node[keys[-1]] and isinstance(node[keys[-1]], dict | list) and data.draw(st.integers(0, 4))):
            break
        node = node[keys[-1]]
    node[keys[-1]] = junk = data.draw(JUNK)
    path.write_text(json.dumps(document))
    summary, explanation = answers(path)
    names = [key for key in keys if isinstance(key, str)]
    if UNREAD.intersection(names) or names[-2:] == ["attrs", "dtype"]:
        assert summary == before
    elif isinstance(summary, od.PackageError):
        assert str(path) in str(summary)
        assert names[-1] in str(summary) or "names the path" in str(summary)
        assert isinstance(explanation, od.PackageError)
    else:
        assert junk is None or isinstance(junk, TYPES.get(keys[-1], object))
        assert summary.split()[:2] == before.split()[:2]
        if sample.parent.name == "config":
            listed = [(entry.get("binInfo") or {}).get("jsonFilePath") for entry in document["binList"]]
            candidates = [each["name"] for each in json.loads(explanation)["candidates"]]
            assert candidates == [name for name in listed if name]
            assert summary.count("\nbinary ") == len(candidates)
