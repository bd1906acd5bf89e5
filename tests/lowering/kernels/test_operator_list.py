import pytest

from exportslim import InputError

pytest.importorskip("executorch")

from exportslim.lowering.kernels import Kernels
from exportslim.lowering.kernels.operator_list import read_operator_list

NAMES = {"aten::add.out", "llama::sdpa.out"}
FILES = {
    "lines.txt": "# ours\naten::add.out  # sums\n\nllama::sdpa.out\n",
    "windows.txt": '\ufeff"aten::add.out";"llama::sdpa.out"\r\n',
    "list.json": '["aten::add.out", "llama::sdpa.out"]',
    "functions.yaml": "- op: add.out\n- func: llama::sdpa.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)\n",
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_same_names(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_operator_list(tmp_path / name) == read_operator_list(str(tmp_path / name)) == NAMES


def test_the_file_that_a_selective_build_writes(tmp_path):
    from executorch.codegen.tools.gen_oplist import gen_oplist

    gen_oplist(path := tmp_path / "selected_operators.yaml", root_ops=",".join(NAMES))
    assert read_operator_list(path) == NAMES
    gen_oplist(path, include_all_operators=True)
    assert read_operator_list(path) == {"default"}


def test_names_add_to_the_default_only_if_it_is_listed():
    alone, more = (Kernels(read_operator_list(text)) for text in ("llama::*", "default, llama::*"))
    assert alone.has("llama::sdpa.out") and not alone.has("aten::add.out")
    assert more.lists("llama::sdpa.out") and more.has("aten::add.out") and not more.lists("aten::add.out")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("short.txt", b"aten::add.out mul.out", "has 'mul.out'. Give each operator by its full name"),
        ("wide.txt", "aten::add.out".encode("utf-16"), "is not UTF-8"),
        ("broken.yaml", b"operators: [", "is not valid YAML"),
        ("other.yaml", b"model: llama", "lists no operators"),
        ("empty.txt", b"# none yet\n", "lists no operators"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_operator_list(tmp_path / name)


@pytest.mark.parametrize(("given", "words"), [("add.out", "cannot be read"), (3, "hold 3"), ([None], "None")])
def test_a_bad_argument_is_refused(given, words):
    with pytest.raises(InputError, match=words):
        read_operator_list(given)
