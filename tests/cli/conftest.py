from pathlib import Path
from typing import NamedTuple

import pytest

from flowexec.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def flowexec(capsys):
    def flowexec(*words):
        try:
            status = main(words)
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return flowexec


@pytest.fixture
def graph_def():
    """Writes m.pbtxt from lines of `name op input...`. Every tensor is a float32."""

    def node(name, op, *inputs):
        attrs = {
            "Const": {
                "dtype": "type: DT_FLOAT",
                "value": "tensor { dtype: DT_FLOAT tensor_shape { dim { size: 5 } } float_val: 2 }",
            },
            "Placeholder": {"dtype": "type: DT_FLOAT"},
        }.get(op, {})
        fields = [f'input: "{x}"' for x in inputs]
        fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items()]
        return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}'

    def graph_def(*lines, more=""):
        text = "\n".join([*(node(*line.split()) for line in lines), more])
        Path("m.pbtxt").write_text(text, "utf-8")
        return "m.pbtxt"

    return graph_def
