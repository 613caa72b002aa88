import copy
import pickle

import pytest

import flowexec as fx


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copied_tensors_and_nodes_can_be_fed_and_fetched(session, duplicate):
    x = fx.placeholder("int32", [])
    y = x + 1
    assert session.run(duplicate(y), {duplicate(x): 1}) == 2
    assert session.run(y, duplicate({x: 2})) == 3
    assert duplicate(y.node) is y.node


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_graph_says_how_to_duplicate_it(graph, duplicate):
    with pytest.raises(TypeError, match=r"use g\.save and fx\.load"):
        duplicate(graph)


def test_the_parts_of_a_graph_say_why_they_do_not_pickle(graph):
    x = fx.placeholder("int32", [])
    for part in (x, x.node, fx.Variable(1)):
        with pytest.raises(TypeError, match="find tensors by name"):
            pickle.dumps(part)
