import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import flowexec as fx
from flowexec import testing
from support.processes import run_python

ROOT = Path(__file__).parent.parent


def packages_loaded_by(code):
    script = (
        f"import sys\nbefore = set(sys.modules)\n{code}\n"
        "loaded = {name.partition('.')[0] for name in set(sys.modules) - before}\n"
        "print(*loaded - sys.stdlib_module_names)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_importing_and_building_load_no_large_package_but_numpy():
    code = "import flowexec as fx\nwith fx.Graph(): fx.tanh(fx.placeholder('half', [2]) + 1)"
    assert packages_loaded_by(code) == {"flowexec", "lazy_loader", "numpy"}


def test_bfloat16_loads_its_package_on_first_use():
    code = "import flowexec as fx\nwith fx.Graph(): fx.placeholder('bfloat16')"
    assert "ml_dtypes" in packages_loaded_by(code)


def test_threads_cannot_deadlock_on_a_first_import():
    """One thread may import `a` while another imports `a.b`, which locks `a.b` and waits for `a`.

    If `a` imports `a.b` itself, Python breaks that cycle with a module that is half made.
    """
    source = ROOT / "src"
    loaded_at_once = run_python("import sys; print(*sys.modules)").split()
    imports = {}
    for path in [*source.rglob("*.py"), source / "flowexec/__init__.pyi"]:
        # What a package imports inside a function comes after its own import has ended.
        indent = "" if path.name == "__init__.py" else " *"
        found = re.findall(
            rf"(?m)^{indent}from (?:flowexec)?(\.\S+) import", path.read_text("utf-8")
        )
        module = ".".join(path.relative_to(source).with_suffix("").parts)
        imports[module] = [f"flowexec{x}" for x in found]
    packages = [x.removesuffix(".__init__") for x in imports if x.endswith(".__init__")]
    importing_their_parts = [
        package
        for package in set(packages) - set(loaded_at_once)
        if any(f"{x}.".startswith(f"{package}.") for x in imports[f"{package}.__init__"])
    ]
    assert "flowexec.numpy_api" in importing_their_parts
    assert not [
        (module, imported)
        for package in importing_their_parts
        for module in imports
        for imported in imports[module]
        if imported.startswith(f"{package}.") and not module.startswith(f"{package}.")
    ]


def test_all_is_sorted_and_is_what_dir_shows():
    assert fx.__all__ == sorted(set(fx.__all__)) == dir(fx)


def test_nothing_public_is_missing_from_all():
    public = {
        name
        for name, value in vars(fx).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert public <= set(fx.__all__)


def test_every_exported_name_and_method_is_documented():
    exported = [getattr(fx, name) for name in fx.__all__ if name not in ("Dim", "TensorLike")]
    exported += [getattr(testing, name) for name in testing.__all__]
    methods = [
        member
        for cls in filter(inspect.isclass, exported)
        for name, member in vars(cls).items()
        if not name.startswith("_") and (inspect.isfunction(member) or type(member) is property)
    ]
    assert fx.Session.run in methods
    assert [x for x in exported + methods if not x.__doc__] == []


def test_the_manual_names_all_that_is_exported():
    index, builders = (
        (ROOT / "docs" / page).read_text("utf-8") for page in ("compatibility.md", "ops.md")
    )
    unnamed = [x for x in fx.__all__ if f"`{x}`" not in index and f"`{x}(" not in builders]
    assert set(unnamed) <= {cls.__name__ for cls in fx.OpError.__subclasses__()}, (
        "run `make docs` for a new builder, and list any other new name in docs/compatibility.md"
    )


def test_the_api_is_as_recorded(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/public_api.py", tmp_path / "api"], check=True)
    assert (tmp_path / "api").read_text() == (ROOT / "tests/public_api.txt").read_text(), (
        "run `make docs` if the API only grew; CONTRIBUTING.md says what must not change"
    )


def test_the_aliases_can_stand_in_annotations():
    assert fx.Tensor in typing.get_args(fx.TensorLike | None)
    assert int in typing.get_args(fx.Dim)


def test_every_builder_takes_a_name_by_keyword():
    builders = [getattr(fx, name) for name in fx.__all__]
    builders = [fn for fn in builders if fn.__module__.startswith("flowexec.kernels")]
    assert fx.add in builders
    for builder in builders:
        assert inspect.signature(builder).parameters["name"].kind is inspect.Parameter.KEYWORD_ONLY


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="No flowexec attribute Sesion"):
        _ = fx.Sesion
