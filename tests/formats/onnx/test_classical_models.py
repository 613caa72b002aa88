"""Models of ai.onnx.ml, as skl2onnx writes them, against scikit-learn and ONNX Runtime."""

import numpy as np
import pytest
import skl2onnx
from sklearn import ensemble, impute, linear_model, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import flowexec as fx
from support.onnx_models import Fed, agrees, floats, integers, loaded, one_node

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X = floats(90, 4)
SCORE = X[:, 0] + X[:, 1] * X[:, 2]
LABELS = {
    "two": (SCORE > 0) * 5 + 2,
    "three": np.array(["a", "b", "é"])[np.digitize(SCORE, [-0.5, 0.5])],
}
TREES = {"n_estimators": 5, "random_state": 0}


def exported(estimator, x, y, **options):
    return skl2onnx.to_onnx(estimator.fit(x, y), x[:1], options=options or None)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestClassifier(**TREES),
        ensemble.GradientBoostingClassifier(**TREES),
        make_pipeline(
            impute.SimpleImputer(),
            preprocessing.StandardScaler(),
            preprocessing.Normalizer(),
            linear_model.LogisticRegression(),
        ),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_classifier_gives_its_labels_and_a_matrix_of_probabilities(estimator, labels):
    model = loaded(exported(estimator, X, LABELS[labels]))
    label, probabilities = model(X).values()
    assert label.tolist() == estimator.predict(X).tolist()
    np.testing.assert_allclose(probabilities, estimator.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize("probability", [False, True])
def test_support_vector_classifiers(kernel, probability, labels):
    estimator = svm.SVC(kernel=kernel, probability=probability, random_state=0)
    agrees(exported(estimator, X, LABELS[labels], zipmap=False), {"X": X}, exact_shapes=False)


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestRegressor(**TREES),
        ensemble.GradientBoostingRegressor(**TREES),
        linear_model.Ridge(),
        svm.SVR(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_regressors(estimator):
    (result,) = loaded(exported(estimator, X, SCORE))(X).values()
    np.testing.assert_allclose(result[:, 0], estimator.predict(X), atol=1e-5)


def test_a_text_classifier_takes_str_or_bytes():
    words = np.array(["the", "Cat", "sat", "on", "an", "mat,", "dog"])
    texts = np.array([" ".join(words[row]) for row in integers(7, 90, 5)], object)
    estimator = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression()
    )
    model = loaded(exported(estimator, texts, LABELS["two"]))
    for feed in texts, [text.encode() for text in texts]:
        np.testing.assert_allclose(
            model(feed)["output_probability"], estimator.predict_proba(texts), atol=1e-5
        )


def stump(mode="BRANCH_LEQ", **changes):
    attrs = {
        "nodes_treeids": [0, 0, 0, 1],
        "nodes_nodeids": [0, 1, 2, 0],
        "nodes_featureids": [1, 0, 0, 0],
        "nodes_modes": [mode, "LEAF", "LEAF", "LEAF"],
        "nodes_values": [0.5, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0, 0],
        "nodes_falsenodeids": [2, 0, 0, 0],
        "target_treeids": [0, 0, 1],
        "target_nodeids": [1, 2, 0],
        "target_ids": [0, 1, 0],
        "target_weights": [1.0, -2.0, 4.0],
        "n_targets": 2,
    }
    x = Fed(np.float32([[0, 0.4], [0, 0.5], [0, 0.6], [0, np.nan]]))
    return one_node("ai.onnx.ml.TreeEnsembleRegressor", x, **attrs | changes)


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
@pytest.mark.parametrize("missing", [0, 1])
def test_each_kind_of_split(mode, missing):
    agrees(*stump(f"BRANCH_{mode}", nodes_missing_value_tracks_true=[missing, 0, 0, 0]))


@pytest.mark.parametrize("how", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_each_way_to_combine_trees(how):
    agrees(*stump(aggregate_function=how, base_values=[0.25, 0.0]))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"nodes_truenodeids": [0, 0, 0, 0]}, "leads back"),
        ({"nodes_featureids": [2, 0, 0, 0]}, "index 2 is out of range"),
    ],
)
def test_a_broken_tree_fails_the_step(changes, complaint):
    model, feeds = stump(**changes)
    with pytest.raises(fx.InvalidArgumentError, match=complaint):
        loaded(model)(**feeds)


@pytest.mark.parametrize("how", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_trees_that_each_score_one_target_have_no_table_of_leaves_by_targets(how):
    model, feeds = stump(target_ids=[700, 700, 3], n_targets=1000, aggregate_function=how)
    (node,) = [x for x in agrees(model, feeds).graph.nodes if x.op == "fx.TreeEnsemble"]
    assert node.inputs[-1].shape[1] == 1


def test_a_split_that_leads_to_no_node_is_refused():
    model, _ = stump(nodes_truenodeids=[7, 0, 0, 0])
    with pytest.raises(fx.InvalidArgumentError, match="a node that its tree does not have"):
        loaded(model)


def test_two_base_values_for_the_one_score_of_two_classes_are_refused():
    model = exported(ensemble.GradientBoostingClassifier(**TREES), X, LABELS["two"])
    (base,) = [x for node in model.graph.node for x in node.attribute if x.name == "base_values"]
    base.floats.append(9)
    with pytest.raises(fx.UnimplementedError, match="two base values"):
        loaded(model)


WORDS = Fed(np.array([["a"], ["é"], ["new"]], object))
NUMBERS = Fed(np.array([[3], [5], [8]]))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("OneHotEncoder", [WORDS], {"cats_strings": ["é", "a"]}),
        ("OneHotEncoder", [NUMBERS], {"cats_int64s": [5, 3]}),
        ("CategoryMapper", [WORDS], {"cats_strings": ["é", "a"], "cats_int64s": [5, 3]}),
        ("CategoryMapper", [NUMBERS], {"cats_strings": ["é", "a"], "cats_int64s": [5, 3]}),
        (
            "LabelEncoder",
            [NUMBERS],
            {"keys_int64s": [5], "values_floats": [0.5], "default_float": 2.0},
        ),
        ("Imputer", [NUMBERS], {"imputed_value_int64s": [1], "replaced_value_int64": 5}),
        ("FeatureVectorizer", [Fed(floats(3, 2)), Fed(floats(3, 4))], {"inputdimensions": [3, 2]}),
        *[
            ("Normalizer", [Fed(np.float32([[1, -3], [0, 0]]))], {"norm": norm})
            for norm in ("MAX", "L1", "L2")
        ],
    ],
)
def test_features(op, inputs, attrs):
    agrees(*one_node(f"ai.onnx.ml.{op}", *inputs, **attrs))


def test_an_unknown_category_fails_the_step_unless_zeros_are_allowed():
    model, feeds = one_node("ai.onnx.ml.OneHotEncoder", WORDS, cats_strings=["é", "a"], zeros=0)
    with pytest.raises(fx.InvalidArgumentError, match="a category is unknown"):
        loaded(model)(**feeds)
