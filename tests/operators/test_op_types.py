from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from opdock.operators import INVALID_OP_TYPE_ID, OP_TYPES, OpTypeDict, list_files, read_file
from opdock.plugin import OpIOType

Mode = od.OpImplMode
TEXTS = [
    "default", "high_performance", "high_precision", "super_performance", "support_out_of_bound_index",
    "enable_float32_execution", "enable_hi_float32_execution", "keep_fp16",
]  # fmt: skip


def test_an_empty_dictionary():
    types = OpTypeDict()
    assert (len(types), types.names, types.id_of("Add"), types.name_of(0)) == (0, (), 0, "BEGIN__")
    assert types.trans_data_id == INVALID_OP_TYPE_ID == 0xFFFFFFFF
    assert types.config_names.candidates(0) == [""]
    with pytest.raises(od.ArgumentError, match="no op type has the id 1"):
        types.config_names.candidates(1)


@given(st.lists(st.sampled_from(["Add", "add", "TransData", "A b", "Ünï"]), min_size=1))
def test_ids_follow_the_order_of_first_addition(names):
    types, distinct = OpTypeDict(), list(dict.fromkeys(names))
    assert [types.add(name) for name in names] == [distinct.index(name) + 1 for name in names]
    assert types.names == ("BEGIN__", *distinct)
    assert [types.name_of(i) for i in range(-1, len(types) + 1)] == ["BEGIN__", *types.names, "BEGIN__"]
    assert types.trans_data_id == (types.id_of("TransData") or INVALID_OP_TYPE_ID)


def test_threads_agree_on_ids():
    types, names = OpTypeDict(), [f"Op{i}" for i in range(500)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: [types.add(name) for name in names], range(4)))
    assert results == [list(range(1, 501))] * 4


def test_the_built_in_operators_are_in_the_process_wide_one():
    assert OP_TYPES.name_of(OP_TYPES.trans_data_id) == "TransData"
    assert OP_TYPES.name_of(OP_TYPES.config_names.op_type_of("layer_norm.json")) == "LayerNorm"
    assert od.find_operator("LayerNorm") is od.ops.layer_norm
    with pytest.raises(od.ArgumentError, match=r"'layernorm'.*LayerNorm"):
        od.find_operator("layernorm")


@pytest.mark.parametrize(
    ("op_type", "stems"),
    [
        ("AddN", ["add_n"]),
        ("TopKV2", ["top_k_v_2", "top_k_v2"]),
        ("Conv2DBackpropInput", ["conv_2_d_backprop_input", "conv2d_backprop_input"]),
        ("ROIAlignGrad", ["r_o_i_align_grad"]),
    ],
)
def test_config_names(op_type, stems):
    types = OpTypeDict()
    names, type_id = types.config_names, types.add(op_type)
    for _ in range(2):
        names.update(type_id, "own.json")
        names.update(99, "nobody.json")
    assert names.candidates(type_id) == [f"{stem}.json" for stem in [*stems, "own"]]
    assert [names.op_type_of(name) for name in (f"{stems[-1]}.json", stems[-1], "nobody.json")] == [1, 0, 0]


def test_the_later_op_type_takes_a_contested_name():
    types = OpTypeDict()
    assert [types.add("AddN"), types.add("Add_n"), types.config_names.op_type_of("add_n.json")] == [1, 2, 2]


def test_file_helpers(tmp_path):
    for name in ("b.json", "a.json", "a.o"):
        (tmp_path / name).write_bytes(b"\xff\r\n")
    (tmp_path / "folder.json").mkdir()
    assert list_files(tmp_path, ".json") == ["a.json", "b.json"]
    assert read_file(tmp_path / "a.o") == b"\xff\r\n"
    for bad in (
        lambda: read_file(tmp_path / "folder.json"),
        lambda: read_file(tmp_path / "absent"),
        lambda: read_file(tmp_path / "a.o", limit=2),
        lambda: list_files(tmp_path / "a.o", ".json"),
    ):
        with pytest.raises(od.PackageError, match=tmp_path.name) as raised:
            bad()
        assert raised.value.code == 561000


def test_the_numbers_of_the_enums():
    assert [(t.name, t.value) for t in od.CoreType] == [
        ("AI_CORE", 0),
        ("AI_CPU", 1),
        ("DVPP", 2),
        ("NO_CALC", 3),
    ]
    assert [int(t) for t in OpIOType] == [0, 1, 2]
    assert [int(mode) for mode in od.OpExecMode] == [0, 1, 0xFFFFFFFF]
    assert od.LaunchConfig(exec_mode="hf32").exec_mode is od.OpExecMode.HF32
    with pytest.raises(od.ArgumentError, match="hf32"):
        od.LaunchConfig(exec_mode=od.OpExecMode.RESERVED)


@pytest.mark.parametrize(("index", "text"), list(enumerate(TEXTS)))
def test_a_mode_has_a_bit_a_text_and_an_index(index, text):
    mode = Mode.parse(text)
    assert (mode, mode.text, mode.index, mode.index_char) == (1 << index, text, index, str(index))
    assert Mode.parse(text.replace("float32", "float_32")) is mode
    assert Mode.parse(text.upper()) is Mode.RESERVED


@given(st.integers(0, 0x3FF).filter(lambda bits: bits.bit_count() != 1 or bits > 0x80) | st.just(0xFFFFFFFF))
def test_anything_but_one_mode_is_unknown_and_has_no_index(bits):
    assert Mode(bits).text == "unknown"
    with pytest.raises(od.ArgumentError, match="has no index"):
        _ = Mode(bits).index
