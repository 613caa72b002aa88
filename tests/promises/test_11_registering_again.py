"""A re-run cell replaces its ops and kernels for new nodes; another module may not."""

import textwrap

import pytest

import flowexec as fx
from support.processes import run_python

KERNEL = """
    @fx.register_kernel({op!r}, **{options})
    class Kernel(fx.OpKernel):
        def compute(self, ctx):
            ctx.set_output(0, {value})
"""


def cell(module, source):
    namespace = {"__name__": module, "fx": fx}
    exec(textwrap.dedent(source), namespace)
    return namespace


def kernel(module, op, value, **options):
    cell(module, KERNEL.format(op=op, value=value, options=options))


def define(module, op, attr="T: {int32, float}", more=""):
    source = (
        f"op = fx.register_op({op!r}, inputs=['x: T'], outputs=['y: T'], attrs=[{attr!r}]{more})"
    )
    return cell(module, source)["op"]


def test_older_nodes_keep_their_kernel(session, one):
    build = define("notebook", "Rerun")
    kernel("notebook", "Rerun", 1)
    old = build(one)
    define("notebook", "Rerun", "T: type")
    kernel("notebook", "Rerun", 2)
    assert session.run([old, build(one), build(fx.cast(one, "int8"))]) == [1, 2, 2]


def test_a_kernel_may_come_after_its_nodes_or_before_its_op(session, one):
    node = define("a", "Late")(one)
    with pytest.raises(fx.NotFoundError, match="register_kernel"):
        session.run(node)
    kernel("b", "Late", 1)
    kernel("b", "Early", 2)
    assert session.run([node, define("a", "Early")(one)]) == [1, 2]


def test_functions_of_one_name_keep_their_own_code(session):
    source = "@fx.op(outputs=['y: {}'])\ndef answer(): return {}"
    versions = [("a", "int32", 1), ("a", "int64", 2), ("b", "float", 3)]
    builders = [cell(module, source.format(*rest))["answer"] for module, *rest in versions]
    assert session.run([build() for build in builders]) == [1, 2, 3]


def test_from_elsewhere_only_the_same_definition_is_accepted():
    define("a", "Shared")
    define("b", "Shared", "T: {float, int32}", ", shape_fn=fx.unchanged_shape, doc='Other words.'")
    for attr in ("T: type", "T: {int32, float} = DT_FLOAT"):
        with pytest.raises(fx.AlreadyExistsError, match="in module a"):
            define("b", "Shared", attr)
    with pytest.raises(fx.AlreadyExistsError, match="built-in"):
        define("b", "Tanh")


def test_two_modules_cannot_claim_one_kernel_slot():
    kernel("a", "Contested", 1)
    with pytest.raises(fx.AlreadyExistsError, match="from a"):
        kernel("b", "Contested", 2)


def test_the_most_specific_kernel_wins(session):
    build = define("a", "Specific", "T: type")
    kernel("a", "Specific", 1, type_constraints={"T": "int8"})
    kernel("b", "Specific", 2, type_constraints={"T": ["int8", "int16"]})
    kernel("c", "Specific", 3)
    kernel("d", "Specific", 4, device="GPU", type_constraints={"T": "int32"})
    assert session.run([build(fx.constant(0, t)) for t in ("int8", "int16", "int32")]) == [1, 2, 3]


def test_a_missing_kernels_error_lists_those_that_exist(session, one):
    build = define("a", "Partial")
    kernel("a", "Partial", 1, type_constraints={"T": ["int32"]})
    kernel("a", "Partial", 1, device="GPU", host_memory=["x"])
    with pytest.raises(fx.NotFoundError) as caught:
        session.run(build(one))
    assert caught.value.phase == "construction"
    for words in ("CPU, T=float32", "CPU, T in {int32} (from a)", "GPU, host memory for ['x']"):
        assert words in str(caught.value)


def test_a_node_on_another_device_gets_no_cpu_kernel(session, one):
    vector = fx.reshape(one, [1])
    with fx.device("GPU"):
        y = fx.unique(vector)
    with pytest.raises(fx.NotFoundError, match=r"no kernel for GPU(?s:.*)CPU \(built in\)"):
        session.run(y)


@pytest.mark.parametrize("options", [{"type_constraints": {"U": "int8"}}, {"host_memory": ["z"]}])
def test_a_kernel_must_name_real_attrs_and_arguments(options):
    define("a", "Named")
    with pytest.raises(fx.InvalidArgumentError, match="of op Named"):
        kernel("a", "Named", 1, **options)


def test_a_users_kernel_beats_a_built_in_and_is_neither_fused_nor_folded():
    output = run_python("""
        calls = []

        @fx.register_kernel("Neg", type_constraints={"T": ["float32"]})
        class Neg(fx.OpKernel):
            def compute(self, ctx):
                calls.append(ctx.node_name)
                ctx.set_output(0, ctx.input(0) + 100)

        with fx.Graph() as g:
            x = fx.placeholder("float32", [])
            f = fx.Session(g).compile([-(x * 2) + 1, -fx.constant(1.0), -fx.constant(1)], [x])
        f(1)
        print(*f(1), len(calls))
    """)
    assert output == "103.0 101.0 -1 4"


def test_a_cell_re_run_with_wider_constraints_replaces_its_kernel(session, one):
    build = define("notebook", "Widened")
    kernel("notebook", "Widened", 1, type_constraints={"T": ["float32"]})
    old = build(one)
    kernel("notebook", "Widened", 2, type_constraints={"T": ["float32", "int32"]})
    assert session.run([old, build(one)]) == [1, 2]


def test_the_classes_of_one_factory_do_not_replace_each_other(session, one):
    build = define("a", "Factory")
    for value, types in enumerate([["float32"], ["float32", "int32"]]):

        @fx.register_kernel("Factory", type_constraints={"T": types})
        class Kernel(fx.OpKernel):
            answer = value

            def compute(self, ctx):
                ctx.set_output(0, self.answer)

    assert session.run([build(one), build(1)]) == [0, 1]
