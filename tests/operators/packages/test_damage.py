"""Test that harmless edits of a package's files are accepted, and that damage is named."""

import json
import shutil

import pytest

import opdock as od
from support import command, edit_json
from support.packages import CONFIG, HOST_CODE, kernel_json, sqrt


def test_files_as_windows_saves_them_with_unknown_keys_and_many_entries(package):
    def lengthen(config):
        config["binList"][:0] = [
            config["binList"][1] | {"outputs": [{"dtype": f"int{n}"}]} for n in range(500)
        ]

    edit_json(package / CONFIG, lengthen)
    for path in [*package.rglob("*.json"), package / HOST_CODE]:
        text = path.read_text()
        if path.suffix == ".json":
            text = json.dumps({"note": "by hand", **json.loads(text)}, indent=1)
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert sqrt() == 10
    assert "Sqrt, 503 binaries" in command("inspect", package)


def set_path(package, path):
    edit_json(package / CONFIG, lambda config: config["binList"][1]["binInfo"].update(jsonFilePath=path))


def link_out(package):
    binary = kernel_json(package).with_suffix(".o")
    binary.symlink_to(binary.rename(package.parent / "outside.o"))


def edit_kernel(change):
    return lambda package: edit_json(kernel_json(package), change)


def edit_manifest(change):
    return lambda package: edit_json(package / "opdock.json", change)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "my package, which is not a folder"),
        (lambda package: (package / "opdock.json").unlink(), "has no opdock.json"),
        (edit_manifest(lambda m: m.update(formatVersion=2, target=0)), r"opdock\.json has format version 2"),
        (edit_manifest(lambda m: m.pop("formatVersion")), r"opdock\.json, formatVersion is missing"),
        (
            edit_manifest(lambda m: m["target"].update(abi="vax/1")),
            r"opdock\.json was built for the ABI 'vax/1'",
        ),
        (
            edit_manifest(lambda m: m["target"].update(cpu="z80", features=["ldir"])),
            r"CPU z80.*lacks its ldir",
        ),
        (edit_manifest(lambda m: m["runtime"].update(name="../../x")), "leaves the package"),
        (
            lambda package: next(package.rglob("runtime_*.o")).write_bytes(b""),
            r"runtime_\w+\.o has the sha256",
        ),
        (lambda package: (package / CONFIG).write_text("{"), r"sqrt\.json is not valid JSON"),
        (lambda package: (package / CONFIG).unlink(), r"sqrt\.json, which is missing"),
        (
            lambda package: set_path(package, "../../../../../x.json"),
            r"sqrt\.json names .* leaves the package",
        ),
        (lambda package: set_path(package, "absent.json"), r"cannot read .*absent\.json"),
        (lambda package: (package / HOST_CODE).write_text(""), r"operators\.py has the sha256"),
        (link_out, r"\.o', which leaves the package"),
        (lambda package: kernel_json(package).with_suffix(".o").write_bytes(b"x"), r"_1\.o has the sha256"),
        (lambda package: kernel_json(package).with_suffix(".o").unlink(), r"cannot read .*_1\.o"),
        (edit_kernel(lambda k: k.update(magic="PLAIN")), r"_1\.json has the magic 'PLAIN'"),
        (
            edit_kernel(lambda k: k["compileInfo"]["target"].update(abi="vax/1")),
            r"_1\.o was built for the ABI",
        ),
        (edit_kernel(lambda k: k.pop("compileInfo")), r"_1\.json, compileInfo is missing"),
    ],
)
def test_damage_is_named_before_any_code_is_loaded(package, tmp_path, monkeypatch, spoil, message):
    monkeypatch.setenv("WITNESS", str(tmp_path / "witness"))
    spoil(package)
    with od.open() as dev:
        with pytest.raises(od.PackageError, match=message):
            od.ops.sqrt(x := dev.tensor([4, 4], "f4"))
        assert (dev.binaries, x.numpy().tolist()) == ([], [4, 4])
    assert not (tmp_path / "witness").exists()
