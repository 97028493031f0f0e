import contextlib
import json
import struct
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
from opdock.kernels import ExtInfo, Record, RecordType, ShapeAndType, ShapeKind

VECTORS = json.loads(Path(__file__).with_name("ext_info_vectors.json").read_text())["vectors"]
STEPS = {
    "update_execute_mode": lambda info, flag: info.update_static(flag),
    "update_session_info": lambda info, session_id, kernel_id, sess_flag: info.update_session(
        session_id, kernel_id, sess_flag
    ),
    "update_event_id": lambda info, event_id: info.update_event_id(event_id),
    "update_workspace": lambda info, size, addr: info.update_workspace(size, addr),
    "update_input": lambda info, index, dtype, dims: info.update_input(index, dims),
    "update_output": lambda info, index, dtype, dims, range=(): info.update_output(index, dims, ranges=range),
    "update_output_dims": lambda info, index, dtype, dims: info.update_output(index, dims, dtype),
    "get_output": lambda info, index: info.output(index),
}


def outcome(call, *arguments, **keywords):
    try:
        return 0, call(*arguments, **keywords)
    except od.Error as error:
        return error.code, None


def parse(vector):
    inputs, outputs, kind = vector["handler"].values()
    return ExtInfo.parse(
        bytes.fromhex(vector["hex"]), inputs=inputs, outputs=outputs, shape_kind=ShapeKind(kind)
    )


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_golden_vectors(vector):
    wanted = vector["parse"]
    status, info = outcome(parse, vector)
    assert status == wanted["status"]
    if status:
        return
    assert bytes(info).hex() == wanted["hex_after"]
    assert [(record.type, len(record.payload)) for record in info.records] == [
        (r["type"], r["length"]) for r in vector["records"]
    ]
    getters = [wanted[name] for name in ("deploy_type_flag", "qos_level_flag", "mem_type", "memcpy_kind")]
    assert [info.deploy_flag, info.qos_flag, info.memory_type, info.copy_kind] == getters
    for step in vector["steps"]:
        result = step.get("result")
        expected = step["status"], result and (tuple(result["dims"]), result["dtype"])
        assert outcome(STEPS[step["op"]], info, **step["args"]) == expected
    assert bytes(info).hex() == vector["hex_after_steps"]


@pytest.mark.parametrize("vector", VECTORS[:3], ids=lambda vector: vector["name"])
def test_build_lays_a_blob_out_as_the_compiler_does(vector):
    name, kind, _, topic, inputs, outputs, *extra = vector["records"]
    tensors = (
        [ShapeAndType(t["dims"], t["dtype"]) for t in record["payload"]["tensors"]]
        for record in (inputs, outputs)
    )
    options = {"topic": topic["payload"]["value"], "extra": [RecordType(record["type"]) for record in extra]}
    assert (
        bytes(
            ExtInfo.build(name["payload"]["text"], *tensors, ShapeKind(kind["payload"]["value"]), **options)
        ).hex()
        == vector["hex"]
    )


def test_records_that_the_handler_only_carries_can_be_read():
    assert (parse(VECTORS[3]).refreshed_addresses, parse(VECTORS[3]).event_id) == (3, None)
    info = parse(VECTORS[4])
    assert (info.op_name, info.unknown_shape_inputs, info.unknown_shape_outputs) == ("x", [0, 2], [])


U64 = st.integers(0, 2**64 - 1)
TENSORS = st.builds(
    ShapeAndType, st.lists(st.integers(-(2**63) + 1, 2**63 - 1), max_size=8).map(tuple), st.integers(0, 44)
)
UNKNOWN = st.builds(Record, st.integers(12, 2**31 - 1) | st.integers(-(2**31), -1), st.binary(max_size=20))
FILLED_LATER = [RecordType.SESSION_INFO, RecordType.ASYNCWAIT, RecordType.WORKSPACE_INFO]


@given(
    st.text(),
    st.lists(TENSORS, min_size=1, max_size=3),
    TENSORS,
    TENSORS,
    st.lists(UNKNOWN, max_size=3),
    U64,
    U64,
    st.integers(0, 2**32 - 1),
    st.booleans(),
)
def test_round_trips(name, inputs, output, changed, unknown, first, second, event_id, flag):
    built = ExtInfo.build(name, inputs, [output], extra=[*unknown, *FILLED_LATER])
    length = len(bytes(built))
    built.update_input(0, *changed)
    built.update_session(first, second, flag)
    built.update_static(flag)
    built.update_event_id(event_id)
    built.update_workspace(second, first)
    assert (built.workspace, len(bytes(built))) == ((second, first), length)
    info = ExtInfo.parse(bytes(built), inputs=len(inputs), outputs=1, shape_kind=ShapeKind(1))
    assert [info.input(i) for i in range(len(inputs))] == [changed, *inputs[1:]]
    assert (info.op_name, info.output(0), info.records[6:-3]) == (name, output, unknown)
    assert (info.session, info.is_static, info.event_id, info.workspace) == (
        (first, second, flag),
        flag,
        event_id,
        (0, 0),
    )


def encoded(kind, payload, announced=None):
    return struct.pack("<iI", kind, len(payload) if announced is None else announced) + payload


PAYLOADS = st.sampled_from([0, 3, 4, 8, 16, 17, 68]).flatmap(
    lambda size: st.binary(min_size=size, max_size=size)
)
NEARLY_RECORDS = st.builds(
    encoded, st.integers(-1, 12), PAYLOADS, st.none() | st.none() | st.integers(0, 2**32 - 1)
)


@settings(max_examples=1000)
@given(
    st.binary() | st.lists(NEARLY_RECORDS, max_size=3).map(b"".join),
    st.integers(0, 1),
    st.sampled_from(ShapeKind),
)
def test_any_bytes_give_a_result_or_one_of_our_errors(blob, count, kind):
    _, info = outcome(ExtInfo.parse, blob, inputs=count, outputs=count, shape_kind=kind)
    if info is None:
        return
    assert b"".join(encoded(*record) for record in info.records) == bytes(info)
    for name, member in vars(ExtInfo).items():
        if isinstance(member, property):
            getattr(info, name)
    for use in (
        lambda: info.input(0),
        lambda: info.update_output(0, [1] * 8),
        lambda: info.update_event_id(1),
        lambda: info.update_session(-1),
    ):
        with contextlib.suppress(od.Error):
            use()
    assert len(bytes(info)) == len(blob)


def test_of_repeated_records_the_first_shapes_and_the_last_of_the_rest_count():
    later_shape = Record(RecordType.OUTPUT_SHAPE, bytes(68))
    info = ExtInfo.build(
        "", [], [ShapeAndType((5,), 0)], extra=[later_shape, Record(RecordType.BITMAP, b"\xff" * 8)]
    )
    info.update_static(False)
    assert info.output(0).dims == (5,)
    assert [payload for kind, payload in info.records if kind == RecordType.BITMAP] == [
        bytes(8),
        b"\xfe" + b"\xff" * 7,
    ]


@pytest.mark.parametrize(
    ("blob", "code"),
    [
        (b"", 145000),
        (encoded(3, bytes(8)), 1343225857),
        (encoded(6, bytes(4)), 1343225857),
        (encoded(0, b"\2\0\0\0"), 145000),
        (encoded(11, b"", 16), 145000),
    ],
)
def test_each_check_has_its_status(blob, code):
    assert outcome(ExtInfo.parse, blob, inputs=0, outputs=0, shape_kind=ShapeKind(1)) == (code, None)


def test_kernel_ids_count_up_and_an_absent_record_uses_none():
    info, bare = ExtInfo.build("", [], [], extra=FILLED_LATER), ExtInfo.build("", [], [])
    info.update_session(7)
    first = info.session.kernel_id
    bare.update_session(7)
    info.update_session(7)
    assert info.session == (7, first + 1, True)
