import inspect
import pkgutil
import re

import pytest

import exports
import quantised_exports
import support

DOCUMENTS = [support.ROOT / "README.md", *sorted(support.ROOT.glob("docs/*.md"))]


def python_blocks(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)


def with_marks(path):
    needs_torch = any("import torch" in block for block in python_blocks(path))
    return pytest.param(path, marks=[pytest.mark.extras] * needs_torch)


@pytest.mark.parametrize("backend", ["cpu_ref", pytest.param("numba_fast", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "document", [*map(with_marks, filter(python_blocks, DOCUMENTS))], ids=lambda path: path.name
)
def test_the_python_in_the_docs_prints_what_it_says(document, backend, tmp_path):
    """A page's blocks run as one program. Each `print(...)  # text` must print that text."""
    program = "\n".join(python_blocks(document))
    (tmp_path / "page.py").write_text(program)
    printed = support.output_of("page.py", cwd=tmp_path, OPDOCK_BACKEND=backend)
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", program)


@pytest.mark.usefixtures("minilm_path")
@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_rank_sentences(backend):
    heading, *ranking = support.output_of(
        support.ROOT / "examples/rank_sentences.py", OPDOCK_BACKEND=backend
    ).splitlines()
    assert backend in heading
    assert [line.split()[1] for line in ranking[:2]] == ["Knead", "Simmer"]


def test_custom_operator():
    lines = support.output_of(support.ROOT / "examples/custom_operator.py").splitlines()
    runs = [
        re.fullmatch(r"(\w+) .*keys (.*), workspace (\d+) bytes, error (.*)", line).groups() for line in lines
    ]
    plans = [("(0,)", "0"), ("(1, 1)", "128")]
    assert [run[:3] for run in runs] == [
        (backend, *plan) for backend in ("cpu_ref", "numba_fast") for plan in plans
    ]
    assert max(float(run[3]) for run in runs) < 1e-5


@pytest.mark.slow
def test_operator_package():
    printed = support.output_of(support.ROOT / "examples/operator_package/build_and_run.py")
    assert re.search(r"^chosen .*/relu/Relu_\w+\.o$", printed, re.MULTILINE)
    assert printed.splitlines()[-3:] == [
        "Relu: [0. 2. 0.] by relu_of_any_length",
        "Histogram: [1 0 2]",
        "Numba was imported: False",
    ]


def test_every_name_that_stands_for_one_of_canns_imports():
    rows = re.findall(r"^\| `.*?\| (.*) \|$", (support.ROOT / "docs/cann-names.md").read_text(), re.MULTILINE)
    names = {name for row in rows for name in re.findall(r"`((?:od|opdock)\.[\w.]+)", row)}
    assert len(rows) > 100
    assert len(names) > 100
    for name in names:
        owner, _, last = re.sub(r"^od\.", "opdock.", name).rpartition(".")
        holder = pkgutil.resolve_name(owner)
        fields = getattr(holder, "__annotations__", ())
        assert (
            last in holder.__all__ if inspect.ismodule(holder) else last in fields or hasattr(holder, last)
        ), name


@pytest.mark.extras
@pytest.mark.parametrize("model_path", [exports.smollm_path, quantised_exports.smollm_by_builder])
def test_the_chat_remembers_its_earlier_turns(model_path):
    questions = "What is the capital of France?", "And of Italy?"
    printed = support.output_of(support.ROOT / "examples/chat.py", *questions, "--model", model_path())
    first, second = printed.splitlines()
    assert "Paris" in first
    assert "Rome" in second
