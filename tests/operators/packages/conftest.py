"""Provide a built package to the tests of this folder."""

import shutil

import pytest

from support.packages import SOURCE, build


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The package of `SOURCE`, which tests copy and never change."""
    return build(tmp_path_factory.mktemp("built"), "MARK = 10" + SOURCE)


@pytest.fixture
def package(built, tmp_path, monkeypatch):
    """A copy of the built package in another place, which `OPDOCK_OPP_PATH` lists."""
    copy = shutil.copytree(built, tmp_path / "my package")
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(copy))
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    return copy
