import copyreg
import pickle
import threading

import pytest

import flowexec as fx
from flowexec.core.errors import locate

CLASSES = [getattr(fx, name) for name in fx.__all__ if name.endswith("Error") and name != "OpError"]


class QuotaError(fx.ResourceExhaustedError):
    def __init__(self, user, limit):
        super().__init__(f"{user} is over {limit}")
        self.limit = limit


def test_every_failing_code_has_one_class_named_after_it():
    assert sorted(cls.code for cls in CLASSES) == list(range(1, 17))
    for cls in CLASSES:
        assert issubclass(cls, fx.OpError)
        assert cls.__name__ == cls.code.name.title().replace("_", "") + "Error"


def test_a_missed_deadline_is_a_timeout_error():
    assert isinstance(fx.DeadlineExceededError("late"), TimeoutError)


def test_a_bare_error_is_just_its_reason():
    error = fx.NotFoundError("no such id")
    assert (str(error), error.node_name, error.step_id) == ("no such id", None, None)


def test_a_build_error_names_the_node_the_op_the_inputs_and_the_line():
    with fx.Graph():
        w = fx.placeholder("float32", [10, 64], name="weights")
        f = fx.placeholder("float32", [32, "n"], name="features")
        with pytest.raises(fx.InvalidArgumentError) as caught:
            fx.matmul(w, f, name="scores")
    assert str(caught.value).splitlines() == [
        "node 'scores' (op MatMul): a has 64 columns but b has 32 rows",
        "  a: float32[10, 64] from 'weights'",
        "  b: float32[32, n]  from 'features'",
        f'  created at test_errors.py:{caught.tb.tb_lineno}: fx.matmul(w, f, name="scores")',
    ]
    assert (caught.value.phase, caught.value.node_name) == ("build", "scores")


def test_a_run_error_gives_the_real_shapes_and_the_step():
    with fx.Graph() as g:
        x = fx.placeholder("float32", ["n"], name="x")
        total = x + [1, 2]  # noqa: RUF005
    with fx.Session(g) as session, pytest.raises(fx.InvalidArgumentError) as caught:
        session.run(total, {x: [1, 2, 3]})
    lines = str(caught.value).splitlines()
    assert lines[1] == "  x: float32[3] from 'x'"
    assert lines[-1] == f"  in step {caught.value.step_id}"


def test_a_long_list_of_inputs_is_cut_short():
    with fx.Graph(), pytest.raises(fx.InvalidArgumentError, match="and 13 more inputs"):
        fx.stack([fx.constant(1)] * 20 + [fx.constant([1])])


@pytest.mark.parametrize("cls", CLASSES)
def test_a_located_error_survives_pickling(cls):
    error = locate(cls("why"), "compute", "n", "Op", ["detail"])
    error.step_id, error.__cause__ = 7, KeyError("k")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.phase, copy.node_name, copy.step_id) == (cls, "compute", "n", 7)
    assert str(copy) == "node 'n' (op Op): why\n  detail\n  in step 7"
    assert repr(copy.__cause__) == "KeyError('k')"


def test_a_cause_that_cannot_be_pickled_is_left_behind(monkeypatch):
    monkeypatch.delitem(copyreg.dispatch_table, fx.UnknownError, raising=False)  # Dask's, if loaded
    error = locate(ValueError(threading.Lock()), "compute", "n", "Op")
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.__cause__) == (str(error), None)


def test_a_users_subclass_keeps_its_type_and_fields_and_the_original_is_untouched():
    original = QuotaError("ann", 5)
    copy = pickle.loads(pickle.dumps(locate(original, "compute", "n", "Op")))
    assert (type(copy), copy.limit, str(copy)) == (QuotaError, 5, "node 'n' (op Op): ann is over 5")
    assert original.node_name is None


def test_any_other_exception_becomes_the_cause_of_an_unknown_error():
    cause = OSError("disk full")
    error = locate(cause, "compute", "n", "Op")
    assert (error.code, error.__cause__) == (fx.Code.UNKNOWN, cause)
    assert str(error) == "node 'n' (op Op): OSError: disk full"


def test_the_error_of_a_nested_run_names_both_nodes():
    inner = locate(fx.NotFoundError("gone"), "compute", "inner", "A")
    outer = locate(inner, "compute", "outer", "B")
    assert str(outer) == "node 'outer' (op B): node 'inner' (op A): gone"
    assert (outer.code, outer.__cause__) == (fx.Code.NOT_FOUND, inner)
