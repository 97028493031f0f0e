import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from opdock.kernels import KernelStore

ITEMS = st.dictionaries(st.text(max_size=5), st.binary(max_size=20), min_size=1, max_size=5)


def item(name, content):
    return b"\xfd\x6e\x77\x5d" + struct.pack("<II", len(name), len(content)) + name + content


def test_the_documented_bytes():
    assert (
        bytes(KernelStore({"add": bytes([1, 2, 3, 4, 5])})).hex()
        == "fd6e775d03000000050000006164640102030405"
    )
    assert bytes(KernelStore()) == b""


@given(ITEMS)
def test_items_are_sorted_and_come_back(items):
    data = bytes(KernelStore(items))
    assert data == b"".join(item(name.encode(), items[name]) for name in sorted(items))
    assert KernelStore.parse(data) == items


def test_the_first_of_a_name_stays_and_any_bytes_may_be_a_name():
    store = KernelStore.parse(item(b"\xff", b"1") + item(b"\xff", b"2"))
    assert bytes(store) == item(b"\xff", b"1")


@given(ITEMS, st.data())
def test_a_cut_inside_an_item_is_refused(items, data):
    whole = bytes(KernelStore(items))
    ends = {len(bytes(KernelStore({name: items[name] for name in sorted(items)[:n]}))) for n in range(1, 6)}
    cut = data.draw(st.integers(0, len(whole)).filter(lambda n: n not in ends))
    with pytest.raises(od.PackageError, match=r"^mine is (truncated|empty)"):
        KernelStore.parse(whole[:cut], "mine")


def test_a_wrong_magic_and_too_many_items_are_refused():
    with pytest.raises(od.PackageError, match="magic 0x5d776e00 at byte 13"):
        KernelStore.parse(item(b"a", b"") + b"\0" + item(b"b", b"")[1:])
    with pytest.raises(od.PackageError, match="more than 100,000 items"):
        KernelStore.parse(item(b"", b"") * 100_001)
