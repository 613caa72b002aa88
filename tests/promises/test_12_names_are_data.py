"""Nothing that a user supplies becomes code."""

import ast
import textwrap

import pytest

import flowexec as fx

NAMES = [
    "x\nraise SystemExit\n#",
    "'); __import__('os').abort() #",
    '"""',
    "<script>alert(1)</script>",
    "%0 = call void @abort()",
    "return",
    "inputs",
    "failures",
    "Prod",
    "Native",
    "123",
    "名前\0",
    "{x}\\",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_only_a_name(graph, session, name):
    echo = fx.op(outputs=["text: string[]"])(lambda *, text: text)
    with fx.name_scope(name):
        x = fx.placeholder("float32", [None], name=name)
    y = fx.prod(fx.exp(fx.multiply(x, 0, name=name), name=name), name=name)
    function = session.compile([y, echo(text=name)], [x])
    assert [result.item() for result in function([1, 2])] == [1, name]

    source = function.explain().partition("    def region")[2].partition("\n#")[0]
    tree = ast.parse(textwrap.dedent("    def region" + source))
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    assert called == {"inputs.clear", "Compiled.quick", "Compiled.run", "asarray", "Prod"}
    assert not any(isinstance(node, ast.Constant) for node in ast.walk(tree))
    assert "<script" not in graph.summary()._repr_html_()


def test_names_and_constants_are_not_in_the_llvm_ir(session, monkeypatch, compilations):
    from llvmlite import binding

    sources, parse = [], binding.parse_assembly
    monkeypatch.setattr(
        binding, "parse_assembly", lambda ir, *a: sources.append(ir) or parse(ir, *a)
    )
    x = fx.placeholder("int64", ["secret_size"], name="secret_input")
    y = fx.negative(x * 123456789, name="secret_output")
    assert session.compile(y, [x])([1]) == [-123456789]
    assert "mul" in (text := "".join(sources))
    assert "secret" not in text
    assert "123456789" not in text
