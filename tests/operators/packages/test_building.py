"""Test what `opdock build` writes, and what it leaves alone."""

import os
import shutil

import pytest

import opdock as od
from support import command
from support.packages import SOURCE, STEP, build


def test_nobody_else_may_write_to_a_package_whatever_the_umask(tmp_path):
    earlier = os.umask(0)
    try:
        package = build(tmp_path, STEP.replace("DTYPE", "f4"))
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in (package, *package.rglob("*"))} == {0o755, 0o644}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "implements no operator"),
        ("\nimport absent_module", r"source\.py:2 raised ModuleNotFoundError.*only this file"),
        ("def broken(:", "SyntaxError"),
        (
            STEP.replace(
                '["DTYPE"])', '["f4", "f8"], examples=[od.Example(od.TensorSpec((1,), "f4"))])'
            ).replace("DTYPE", "f4"),
            "first input of float64",
        ),
        (
            "MARK = 1" + SOURCE.replace(", examples=EXAMPLES", ""),
            rf"no example of Sqrt reaches .*{2**64 - 1}",
        ),
        ("MARK = 1" + SOURCE.replace("od.ops.matmul", "od.ops.conv2d"), "Conv2D refuses the default example"),
        ("MARK = [1]" + SOURCE.replace("MARK + ", "MARK * "), "outside the kernel language"),
        (
            "import opdock as od\nod.ops.relu.implement_on_host(od.host_kernel(abs))",
            "nothing but device kernels",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_failed_build_leaves_the_earlier_package(built, tmp_path, source, message):
    earlier = shutil.copytree(built, tmp_path / "package")
    before = {path: path.read_bytes() for path in earlier.rglob("*") if path.is_file()}
    with pytest.raises(od.Error, match=message):
        build(tmp_path, source)
    assert {path: path.read_bytes() for path in earlier.rglob("*") if path.is_file()} == before


def test_a_build_replaces_a_package_and_nothing_else(built, tmp_path):
    (shutil.copytree(built, tmp_path / "package") / "README").write_text("mine")
    package = build(tmp_path, "MARK = 10" + SOURCE.partition("od.ops.matmul")[0])
    assert sorted(path.name for path in package.iterdir()) == ["README", "op_impl", "opdock.json"]
    assert not list(package.rglob("MatMul*"))
    (package / "opdock.json").unlink()
    with pytest.raises(od.ArgumentError, match="would be lost"):
        build(tmp_path, SOURCE)
    with pytest.raises(od.UnsupportedError, match="'cpu_ref' has no kernel binaries"):
        command("build", tmp_path / "source.py", "-o", tmp_path / "other")
