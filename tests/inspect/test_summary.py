from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope

import paramtree as pt
from tests.helpers import both_forms, make_mesh, named, raises, random_tree


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data + " "


def names(summary):
    return [line.split()[0] for line in str(summary).splitlines()[1:-1]]


@both_forms
def test_repr_is_short_and_reads_no_values(form):
    tree = form(random_tree(**{f"l{i}": (2, 3) for i in range(50)}))
    for x in jax.tree.leaves(tree):
        x.delete()
    assert "50 leaves" in repr(tree)
    assert "l0: float32[2, 3]" in repr(tree)
    assert len(repr(tree).splitlines()) <= 10
    assert "svg" not in dict(Page(tree._repr_html_()).tags)
    assert "True" in repr(random_tree().mask("fc1"))


def test_rows_are_in_natural_order_and_fold_by_depth():
    tree = {f"layer{i}": {"w": pt.Spec((i, 100), jnp.bfloat16)} for i in (10, 2, 1)}
    assert names(pt.summary(tree)) == ["layer1/", "w", "layer2/", "w", "layer10/", "w"]
    assert names(pt.summary(tree, depth=1)) == ["layer1/", "layer2/", "layer10/"]
    assert str(pt.summary(tree)).endswith("3 leaves, 1,300 elements (1,300 trainable), 2.6 kB")
    with raises(ValueError, "depth"):
        pt.summary(tree, depth=0)


@both_forms
def test_it_shows_tracers_and_devices(form):
    def show(tree):
        shown.extend([str(pt.summary(tree)), pt.summary(tree)._repr_html_()])

    shown = []
    jax.jit(show)(form(random_tree()))
    assert all("traced" in text and "(8, 16)" in text for text in shown)
    show({"w": jax.device_put(jnp.ones((8, 16)), named(make_mesh((8,)), None, "data"))})
    assert all("8 x (8, 2)" in text for text in shown[2:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [lambda i: (3,), lambda i: (i % 7 + 1,)], ids=["alike", "different"]
)
def test_ten_thousand_leaves_fit_on_a_screen(shape):
    tree = {
        f"blocks/{i}/{name}": np.ones(shape(i), np.float32) for i in range(5000) for name in "wb"
    }
    summary = pt.summary(tree)
    assert len(str(summary).splitlines()) <= 62
    assert "more" in str(summary)
    assert (summary.leaves, summary.nbytes) == (10_000, sum(x.nbytes for x in tree.values()))
    assert len(summary._repr_html_()) < 300_000


def test_names_and_tags_stay_text():
    name = '<img src=x onerror="x">\x1b[2J\n\u202e'
    tree = pt.Params({f"{name}/{name}": 1.0}).tag("**", "<b>\x07")
    page = Page(tree._repr_html_())
    assert not {"img", "b"} & set(dict(page.tags))
    assert all("onerror" not in attributes for _, attributes in page.tags)
    assert '<img src=x onerror="x">\\x1b' in page.text
    with pytest.raises(KeyError) as caught:
        tree[name + "x"]
    for text in (repr(tree), str(pt.summary(tree)), str(pt.diff(tree, {})), str(caught.value)):
        assert text.replace("\n", "").isprintable()


@both_forms
def test_each_leaf_gets_a_histogram(form):
    tree = {
        "a": np.float32([0, 0, 0, 0, 1, 1, np.nan]),
        "big": np.ones((1100, 1000), np.float32),
        "key": jax.random.key(0),
        "none": np.ones(0),
    }
    page = Page(form(tree)._repr_html_())
    assert [attributes["d"] for tag, attributes in page.tags if tag == "path"] == [
        "M0 16v-16h3v16zM76 16v-8h3v8z",
        "M40 16v-16h3v16z",
    ]
    assert "0 to 1" in page.text
    assert "(sample)" not in page.text  # That every element is 1 is certain.
    assert page.text.count("NaN or inf") == 1


@both_forms
def test_treescope_shows_the_leaves_by_path(form):
    tree = form(random_tree())
    text = treescope.render_to_text(tree)
    assert text.startswith(type(tree).__name__)
    assert "'fc1/w'" in text
    assert "float32(8, 16)" in text
