import json
import pickle
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import paramtree as pt
from paramtree.sharding import Placement, split
from tests.helpers import (
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    bytes_read,
    hub_file,
    in_two_processes,
    notices,
    raises,
    reference,
)

RULES = {
    "blocks/{n}/kernel": ("layers.{i}.{n}.weight", "(h k) d -> d h k"),
    "{*m}/kernel": ("{m}.weight", "o i ... -> ... i o"),
    "{*m}/bias": "{m}.bias",
}
TABLE = pt.Conversion(RULES)
ONES = np.ones(1, np.float32)


def draw(shapes):
    rng = np.random.default_rng(0)
    return {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}


def zeros(shapes):
    return {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}


# Eleven layers, whose numbers do not sort as text does.
THEIRS = draw(
    {f"layers.{i}.q.weight": (8, 4) for i in range(11)}
    | {"out.fc.weight": (2, 4), "out.fc.bias": 2}
)
OURS = pt.Params(
    {
        "blocks/q/kernel": np.stack(
            [THEIRS[f"layers.{i}.q.weight"].T.reshape(4, 2, 4) for i in range(11)]
        ),
        "out/fc/kernel": THEIRS["out.fc.weight"].T,
        "out/fc/bias": THEIRS["out.fc.bias"],
    }
)
LIKE = zeros({path: x.shape for path, x in OURS.items()})


@pytest.fixture
def write(tmp_path):
    def write(tensors=THEIRS):
        save_file(tensors, file := tmp_path / "model.safetensors")
        return file

    return write


def assert_holds(file, tensors):
    found = load_file(file)
    assert {k: (x.dtype, x.shape, x.tobytes()) for k, x in found.items()} == {
        k: (x.dtype, x.shape, x.tobytes()) for k, x in tensors.items()
    }


def as_shards(folder):
    names = {name: f"model-0000{n % 2}-of-00002.safetensors" for n, name in enumerate(THEIRS)}
    for shard in set(names.values()):
        save_file({k: x for k, x in THEIRS.items() if names[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


WRITERS = {
    "shards": as_shards,
    "npz": lambda folder: np.savez(folder / "a.npz", **THEIRS) or folder / "a.npz",
    "msgpack": lambda d: (d / "a").write_bytes(serialization.to_bytes(THEIRS)) and d / "a",
    "orbax": lambda folder: pt.save(folder / "a", OURS, via=TABLE) or folder / "a",
}


@pytest.mark.parametrize("writer", WRITERS)
def test_each_format_loads_through_a_table(tmp_path, writer, monkeypatch):
    monkeypatch.setattr("paramtree._storage.formats.orbax_read._BATCH_BYTES", 1000)
    assert_same(pt.load(WRITERS[writer](tmp_path), like=LIKE, via=TABLE), OURS)


def test_a_save_has_the_published_tensors_and_is_marked_for_pytorch(tmp_path):
    pt.save(file := tmp_path / "a.safetensors", OURS, via=pickle.loads(pickle.dumps(TABLE)))
    assert_holds(file, THEIRS)
    with safe_open(file, "numpy") as opened:
        assert opened.metadata()["format"] == "pt"


def test_each_name_is_written_as_its_rule_spells_it(tmp_path):
    table = pt.Conversion({"{*m}/w": "params/{m}/v1.0", "{*m}": "{m}"})
    tree, file = {"a/b/w": 1.0, "a/b/c": 2.0}, tmp_path / "a.safetensors"
    for sep, other in ((None, "a.b.c"), ("/", "a/b/c")):
        pt.save(file, tree, via=table, sep=sep)
        assert load_file(file) == {"params/a/b/v1.0": 1, other: 2}
        assert pt.load(file, like=dict.fromkeys(tree, 0.0), via=table) == tree


def test_a_setting_is_converted_only_where_a_rule_has_its_path(tmp_path):
    table, file = pt.Conversion({"n": "count", "{x}": "{x}"}), tmp_path / "a.safetensors"
    pt.save(file, {"n": 5, "size": 3, "key": jax.random.key(0)}, via=table)
    assert load_file(file) == {"count": 5}
    assert pt.load(file, like={"n": 0, "size": 4}, via=table) == {"n": 5, "size": 4}
    with raises(ValueError, "names a random key"):
        pt.save(file, {"n": jax.random.key(0)}, via=table)


def nnx_model():
    rngs = nnx.Rngs(0)
    return nnx.Dict(value=nnx.Linear(3, 2, rngs=rngs), drop=nnx.Dropout(0.5, rngs=rngs))


def linen_model():
    layer = linen.Dense(
        2, kernel_init=linen.with_partitioning(jax.nn.initializers.ones, ("a", "b"))
    )
    return {"value": layer.init(jax.random.key(0), jnp.ones(3))["params"]}


def equinox_model():
    key = jax.random.key(0)
    return {"value": eqx.nn.Linear(3, 2, key=key), "f": eqx.nn.Lambda(abs), "d": eqx.nn.Dropout()}


MODELS = {
    "nnx": nnx_model,
    "packed": lambda: pt.pack(nnx_model()),
    "linen": linen_model,
    "equinox": equinox_model,
}


@pytest.mark.parametrize("kind", MODELS)
def test_any_frameworks_model_loads_and_saves(write, tmp_path, kind):
    theirs, model = draw({"value.weight": (2, 3), "value.bias": 2}), MODELS[kind]()
    table = pt.Conversion({"{*m}/kernel": RULES["{*m}/kernel"], "{*m}/{n}": "{m}.{n}"})
    expected = pt.map(lambda _: theirs["value.bias"], model, where="value/bias")
    weight = theirs["value.weight"] if kind == "equinox" else theirs["value.weight"].T
    expected = pt.map(lambda _: weight, expected, where="value/*e*")  # kernel or weight
    for loaded in (
        pt.load(write(theirs), like=model, via=table),
        pt.load(write(theirs), build=MODELS[kind], via=table),
    ):
        assert jax.tree.structure(loaded) == jax.tree.structure(model)
        assert_same(loaded, expected)
    pt.save(tmp_path / "again.safetensors", loaded, via=table)
    assert_holds(tmp_path / "again.safetensors", theirs)


def test_a_leaf_that_is_called_value_keeps_its_name(write):
    like = {"a": {"value": 0.0, "policy": 0.0}, "b": {"value": 0.0}}
    table = pt.Conversion({"b/value": "critic", "{*path}": "{path}"})
    theirs = {
        name: np.array(x) for name, x in {"a.value": 1.0, "a.policy": 2.0, "critic": 3.0}.items()
    }
    loaded = pt.load(write(theirs), like=like, via=table)
    assert loaded == {"a": {"value": 1.0, "policy": 2.0}, "b": {"value": 3.0}}
    table = pt.Conversion({"{m}/value": None, "b": "critic", "a/policy": "a.policy"}, ignore="a")
    loaded = pt.load(write(theirs), like=like, via=table)
    assert loaded == {"a": {"value": 0.0, "policy": 2.0}, "b": {"value": 3.0}}


@both_axis_types
def test_leaves_go_to_their_dtypes_and_shardings(write, mesh):
    specs = {path: pt.Spec(x.shape, jnp.bfloat16, tags="mine") for path, x in LIKE.items()}
    placement = Placement(mesh, {"blocks": split(1, mesh.axis_names[0])})
    loaded = pt.load(write(), like=specs, via=TABLE, placement=placement)
    assert_same(loaded, {path: np.asarray(x).astype(jnp.bfloat16) for path, x in OURS.items()})
    assert_laid_out_alike(loaded, placement.shardings(loaded))
    assert loaded.tags("out/fc/bias") == {"mine"}
    assert_same(pt.load(write(), like=loaded, via=TABLE), loaded)


def test_a_value_that_its_leaf_cannot_hold_raises(write):
    file, like = write({"b": np.float32([1e6])}), {"a": jnp.zeros(1, jnp.float16)}
    with raises(ValueError, "Loading", "'b' holds", "float16"):
        pt.load(file, like=like, via=pt.Conversion({"a": "b"}))


@pytest.mark.slow
def test_two_processes_load_their_shards_and_save_one_file(write, tmp_path):
    code = f"""
table, like = pt.Conversion({RULES}), { {path: x.shape for path, x in LIKE.items()} }
placement = pt.sharding.Placement(jax.devices(), {{"blocks": pt.sharding.split(1)}})
build = lambda: {{path: jax.numpy.ones(shape) for path, shape in like.items()}}
loaded = pt.load(sys.argv[3], build=build, via=table, placement=placement, where="blocks")
assert not loaded["blocks/q/kernel"].is_fully_addressable
pt.save(sys.argv[4], loaded, via=table)
"""
    in_two_processes(code, write(), again := tmp_path / "again.safetensors")
    assert_holds(again, {k: x if "layers" in k else np.ones_like(x) for k, x in THEIRS.items()})


@pytest.mark.parametrize(
    ("pattern", "axis", "heads"),
    [
        ("(h k) d -> d h k", "h", [[0, 1, 2, 3], [4], [5]]),
        ("(h n k) ... -> ... (n h) k", "n", [[0, 3], [1, 4], [2, 5]]),
    ],
)
def test_a_fused_tensor_is_cut_by_the_sizes_of_its_leaves(write, tmp_path, pattern, axis, heads):
    theirs, sizes = (
        draw({f"l.{i}.self.qkv": (12, 5) for i in range(2)}),
        {"n": 3} if axis == "n" else {},
    )
    table = pt.Conversion({("{m}/q", "{m}/k", "{m}/v"): ("l.{i}.{m}.qkv", pattern, axis)}, **sizes)
    whole = np.stack([x.T.reshape(5, 6, 2) for x in theirs.values()])
    ours = {f"self/{name}": whole[:, :, rows] for name, rows in zip("qkv", heads, strict=True)}
    like = jax.tree.map(np.zeros_like, ours)
    assert_same(pt.load(write(theirs), like=like, via=table), ours)
    only_k = pt.load(write(theirs), like=like, via=table, where="self/k")
    assert_same(only_k, like | {"self/k": ours["self/k"]})
    pt.save(tmp_path / "again.safetensors", ours, via=table)
    assert_holds(tmp_path / "again.safetensors", theirs)


@st.composite
def rules_with_tensors(draw_one, scope):
    """A rule, its sizes, its leaves and its tensors, by NumPy's own reshape and transpose."""
    shape = draw_one(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    lead = draw_one(st.lists(st.integers(1, 3), max_size=2))
    names, order = (
        [f"{scope}{n}" for n in range(len(shape))],
        draw_one(st.permutations(range(len(shape)))),
    )

    def side(axes):
        cuts = sorted(draw_one(st.sets(st.integers(1, len(axes)))) | {len(axes)})
        groups = [axes[a:b] for a, b in zip([0, *cuts], cuts, strict=False)]
        text = " ".join(f"({' '.join(names[i] for i in group)})" for group in groups)
        return groups, text, [int(np.prod([shape[i] for i in group])) for group in groups]

    (_, theirs, stored), (groups, ours, wanted) = side(list(range(len(shape)))), side(order)
    sizes = {names[i]: shape[i] for group in groups for i in group[1:]}
    stack = np.arange(np.prod(lead + shape), dtype=np.float32).reshape(lead + shape)
    tensors = {
        ".".join(["x", scope, *map(str, index)]): stack[index].reshape(stored)
        for index in np.ndindex(*lead)
    }
    leaf = np.moveaxis(stack, [len(lead) + i for i in order], range(len(lead), stack.ndim))
    leaf, name = leaf.reshape(lead + wanted), ".".join(["x", "{m}", *["{i}", "{j}"][: len(lead)]])
    rule = name, f"{theirs} -> {ours}"
    if draw_one(st.booleans()):
        return {f"{scope}/{{m}}": rule}, sizes, {f"{scope}/{scope}": leaf}, tensors
    axis = draw_one(st.integers(0, len(groups) - 1))
    outer = shape[groups[axis][0]]
    at = draw_one(st.integers(0, outer)) * wanted[axis] // outer
    parts = np.split(leaf, [at], len(lead) + axis)
    fused = {(f"{scope}/{{m}}/z", f"{scope}/{{m}}/y"): (*rule, names[groups[axis][0]])}
    return (
        fused,
        sizes,
        {f"{scope}/{scope}/{n}": x for n, x in zip("zy", parts, strict=True)},
        tensors,
    )


@pytest.mark.slow
@settings(max_examples=60)
@given(rules_with_tensors("a"), rules_with_tensors("b"))
def test_save_undoes_load_for_any_table(tmp_path, first, second):
    rules, sizes, ours, theirs = (a | b for a, b in zip(first, second, strict=True))
    table, file = pt.Conversion(rules, **sizes), tmp_path / "a.safetensors"
    save_file(theirs, file)
    loaded = pt.load(file, like=jax.tree.map(np.zeros_like, ours), via=table)
    assert_same(loaded, ours)
    pt.save(file, loaded, via=table)
    assert_holds(file, theirs)


# What does not fit.

WRONG = {
    "a layer too many": ({"blocks/q/kernel": (12, 4, 2, 4)}, "needs 'layers.11.q.weight'"),
    "a layer too few": ({"blocks/q/kernel": (10, 4, 2, 4)}, "takes:\n  layers.10.q.weight"),
    "no rule": ({"norm/scale": 4}, "without a rule:\n  norm/scale"),
    "a wrong shape": ({"out/fc/kernel": (2, 4)}, "is (2, 4), 'out/fc/kernel' needs (4, 2)"),
    "a wrong name": ({"out/fc1/bias": 2}, "needs 'out.fc1.bias'"),
    "other axes": ({"blocks/k/kernel": (11, 4, 8)}, "gives 'd h k', not (4, 8)"),
    "no stack": ({"blocks/v/kernel": ()}, "counts i"),
}


@pytest.mark.parametrize("cases", [[case] for case in WRONG] + [list(WRONG)[1:]], ids=str)
def test_one_error_lists_all_that_does_not_fit(write, cases):
    like = LIKE | zeros({path: shape for case in cases for path, shape in WRONG[case][0].items()})
    with raises(ValueError, "model.safetensors", *(WRONG[case][1] for case in cases)):
        pt.load(write(), like=like, via=TABLE)


def test_no_tensor_is_read_before_the_error(write):
    file = write(THEIRS | {"big.bias": np.ones(2**20, np.float32)})

    def load(wrong):
        with raises(ValueError, WRONG[wrong][1]):
            pt.load(file, like=LIKE | zeros(WRONG[wrong][0] | {"big/bias": 2**20}), via=TABLE)

    load("no rule")  # It imports what it needs.
    assert bytes_read(lambda: list(map(load, WRONG))) < 2**20


def test_a_save_refuses_a_leaf_without_a_rule_and_writes_nothing(tmp_path):
    with raises(ValueError, "nothing was saved", "norm/scale", "None"):
        pt.save(tmp_path / "a.safetensors", LIKE | {"norm/scale": 1.0}, via=TABLE)
    with raises(ValueError, "leaves out every leaf"):
        pt.save(tmp_path / "a.safetensors", LIKE, via=pt.Conversion({"{*all}": None}))
    with raises(TypeError, "via is a dict", "pt.Conversion"):
        pt.save(tmp_path / "a.safetensors", LIKE, via=RULES)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rules", "phrases"),
    [
        ({"{n}/w": "weight"}, ["b/w", "'{n}/w' gives the name 'weight'", "'a/w' has"]),
        ({"a/w": "x.w", "b/w": "x/w"}, ["'b/w' gives the name 'x/w'", "rule for 'a/w'"]),
        ({"{n}/w": "{n}.{i}{j}"}, ["gives the name 'a.11"]),
        ({"a/w": None, ("a/w", "b/w"): ("w", "i o -> i o", "o")}, ["finds no leaf for a/w"]),
        ({("a/w", "b/w"): ("w", "i o -> i o", "o")}, ["cannot join (12, 12), (2, 12)"]),
    ],
)
def test_a_rule_that_cannot_serve_this_tree_is_named(write, tmp_path, rules, phrases):
    tree, table = zeros({"a/w": (12, 12), "b/w": (2, 12)}), pt.Conversion(rules)
    with raises(ValueError, *phrases):
        pt.save(tmp_path / "a.safetensors", tree, via=table)
    with raises(ValueError, *phrases):
        pt.load(write(), like=tree, via=table, strict=False)


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("*/w", "w", "stray '*'"),
        ("w", "h.{i:02}.w", "stray '{'"),
        ("a//w", "w", "empty segment"),
        ("w", "h..w", "empty segment"),
        ("w", "{*scope}.w", "only in its name"),
        ("w", np.transpose, "takes a name"),
        ("w", (), "takes a name"),
        ("w", ("w", "o i -> i o", "o"), "a tuple of paths"),
        (("q", "k"), ("w", "o i -> i o"), "a tuple of paths"),
        (("{a}/q", "k"), ("w", "o i -> i o", "o"), "different captures"),
        (("q", "k"), ("w", "o i -> i o", "h"), "cuts along 'h'"),
        (("q", "k"), ("w", "o n -> (o n)", "n"), "first in its group"),
        ("w", ("w", "o i"), "Write 'o i -> i o'"),
        ("w", ("w", "o i -> i"), "both ways"),
        ("w", ("w", "o i -> (i o)"), "all sizes but one"),
    ],
)
def test_a_malformed_rule_raises_with_its_key(key, value, phrase):
    with raises(ValueError, f"the rule for {key!r}", phrase):
        pt.Conversion({key: value}, n=2)


def test_malformed_arguments_raise(write, monkeypatch):
    with raises(TypeError, "takes a dict"):
        pt.Conversion([("a", "b")])
    for sizes in ({"heads": 2}, {"h": 0}, {"ignored": "a"}):
        with raises(ValueError, *sizes, "The axes are"):
            pt.Conversion(RULES, **sizes)
    with raises(ValueError, "like=model"):
        pt.load(write(), via=TABLE)
    monkeypatch.setitem(sys.modules, "einops", None)
    with raises(ImportError, '".[einops]"'):
        pt.Conversion(RULES)
    assert pt.load(write({"b": np.ones(())}), like=0.0, via=pt.Conversion({"value": "b"})) == 1


# Parts.


@pytest.mark.parametrize(
    "ignore", ["out.fc", ["out/*/bias", "**.weight", "out.fc.weight", "absent"]]
)
def test_none_keeps_a_scope_and_ignore_drops_its_tensors(write, tmp_path, ignore):
    table, like = pt.Conversion({"out": None} | RULES, ignore=ignore), LIKE | {"outer/bias": 0.0}
    theirs = THEIRS | {"outer.bias": np.array(2.0)}
    loaded = pt.load(write(theirs), like=like, via=table)
    assert_same(loaded, LIKE | {"blocks/q/kernel": OURS["blocks/q/kernel"], "outer/bias": 2.0})
    file = tmp_path / "again.safetensors"
    with raises(ValueError, "out/fc/bias", "would be lost", "where=~pt.match"):
        pt.save(file, loaded, via=table)
    pt.save(file, loaded, via=table, where=~pt.match("out"))
    assert_holds(file, {name: x for name, x in theirs.items() if not name.startswith("out.")})


def test_specs_have_no_values_to_keep(write):
    specs = {path: pt.Spec(x.shape) for path, x in LIKE.items()}
    with raises(ValueError, "out/fc/bias", "build="):
        pt.load(write(), like=specs, via=pt.Conversion({"out": None} | RULES, ignore="out"))


def test_where_selects_our_paths_and_hides_no_unused_tensor(write):
    like = LIKE | zeros({"out/fc/kernel": (4, 9), "new/scale": 1})
    loaded = pt.load(write(), like=like, via=TABLE, where="blocks")
    assert_same(loaded, like | {"blocks/q/kernel": OURS["blocks/q/kernel"]})
    with raises(ValueError, "layers.10.q.weight"):
        pt.load(write(), like=like | zeros(WRONG["a layer too few"][0]), via=TABLE, where="blocks")


def test_strict_false_lets_whole_leaves_pass_and_no_part_of_a_stack(write, caplog):
    extra = zeros({"new/scale": 1, "new/bias": 1})
    loaded = pt.load(write(THEIRS | draw({"old.w": 1})), like=LIKE | extra, via=TABLE, strict=False)
    assert_same(loaded, dict(OURS) | extra)
    assert all(name in notices(caplog)[0] for name in (*extra, "old.w"))
    with raises(ValueError, "layers.11.q.weight"):
        pt.load(write(), like=LIKE | zeros(WRONG["a layer too many"][0]), via=TABLE, strict=False)
    with raises(ValueError, "without a rule"):
        pt.load(write(), like={"w": 0.0}, via=TABLE, strict=False)


def test_an_8_bit_float_is_not_widened_without_its_scale(tmp_path):
    weight, file = jnp.array([1, 2], jnp.float8_e4m3fn), tmp_path / "a.safetensors"
    pt.save(file, {"fc": {"weight": weight, "weight_scale": 0.5, "input_scale": 2.0}}, sep=".")
    table, wide = (
        pt.Conversion({"w": "fc.weight", "s": "fc.weight_scale"}, ignore="fc"),
        jnp.zeros(2),
    )
    for arguments in (
        {"like": {"w": wide}, "via": table},
        {"like": {"fc/weight": wide}, "strict": False},
        {"where": "fc/weight", "dtype": jnp.bfloat16},
    ):
        with raises(ValueError, "fc/weight", "weight_scale beside it is not read"):
            pt.load(file, **arguments)
    with raises(ValueError, "fc.weight_scale beside it is not read"):
        pt.load(file, like=wide, scope="fc/weight")
    assert_same(pt.load(file, like={"w": 0 * weight}, via=table), {"w": weight})
    assert_same(
        pt.load(file, like={"w": wide, "s": 0.0}, via=table), {"w": 1.0 + jnp.arange(2), "s": 0.5}
    )


# A published model.


class ResNet18(linen.Module):
    """Its modules are named as timm's are."""

    @linen.compact
    def __call__(self, x):
        def unit(x, conv, norm, features, size, stride=1):
            x = linen.Conv(features, (size, size), stride, size // 2, use_bias=False, name=conv)(x)
            return linen.BatchNorm(True, name=norm)(x)

        x = linen.relu(unit(x, "conv1", "bn1", 64, 7, 2))
        x = linen.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, block in np.ndindex(4, 2):
            at, width, stride = f"layer{stage + 1}.{block}.", 64 << stage, 1 + (stage > 0 == block)
            h = linen.relu(unit(x, at + "conv1", at + "bn1", width, 3, stride))
            if stride > 1:
                x = unit(x, at + "downsample.0", at + "downsample.1", width, 1, stride)
            x = linen.relu(x + unit(h, at + "conv2", at + "bn2", width, 3))
        return linen.Dense(1000, name="fc")(x.mean((1, 2)))


@pytest.mark.slow
def test_timms_resnet18_gives_pytorchs_logits_in_linen_and_is_saved_as_it_was(tmp_path):
    file, recorded = (
        hub_file("timm/resnet18.a1_in1k", "model.safetensors"),
        reference("resnet18_logits"),
    )
    names = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
    rules = {"{c}/{*m}/" + ours: "{m}." + theirs for ours, theirs in names.items()}
    rules["params/{*m}/kernel"] = RULES["{*m}/kernel"]
    table, model = pt.Conversion(rules, ignore="**/num_batches_tracked"), ResNet18()
    x = np.float32(np.random.default_rng(0).normal(size=(1, 3, 64, 64))).transpose(0, 2, 3, 1)
    variables = pt.load(file, build=lambda: model.init(jax.random.key(0), x), via=table)
    logits = np.asarray(jax.jit(model.apply)(variables, x))[0]
    np.testing.assert_allclose(logits[::50], recorded["logits"], 0, atol=1e-3)
    assert logits.argmax() == recorded["argmax"]
    pt.save(again := tmp_path / "again.safetensors", variables, via=table)
    assert_holds(again, {k: x for k, x in load_file(file).items() if "num_batches" not in k})


# Rules that would give a wrong result.


@pytest.mark.parametrize(
    "late", [{"head": None}, {"head/w": "head.w"}, {("head/w", "head/b"): ("x", "o -> o", "o")}]
)
def test_a_rule_that_an_earlier_one_hides_raises_with_a_remedy_that_works(write, tmp_path, late):
    tree, general = zeros({"fc/w": 2, "head/w": 2, "head/b": 2}), {"{m}/w": "{m}.weight"}
    table = pt.Conversion(general | late | {"{m}/b": "{m}.bias"})
    phrases = "head/w  takes the rule for '{m}/w'", "without captures first"
    with raises(ValueError, *phrases):
        pt.load(write(), like=tree, via=table, strict=False)
    with raises(ValueError, *phrases):
        pt.save(tmp_path / "a.safetensors", tree, via=table)
    table = pt.Conversion(late | general | {"{m}/b": "{m}.bias"})
    pt.save(tmp_path / "a.safetensors", pt.Params(tree).freeze("head"), via=table)
    assert "head.weight" not in load_file(tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("rules", "read"),
    [
        ({"head/{n}/w": "head.{n}", "head": None}, 1),
        ({"head/a/w": "head.a", "head": None}, 1),
        ({"head": None} | {"head/a/w": "head.a"}, 0),
    ],
)
def test_a_rule_for_a_scope_and_one_within_it_go_by_their_order(write, rules, read):
    like, theirs = zeros({"w": 1, "head/a/w": 1, "head/b": 1}), {"w": ONES, "head.a": ONES}
    loaded = pt.load(write(theirs), like=like, via=pt.Conversion(rules | {"w": "w"}, ignore="head"))
    assert (loaded["head/a/w"], loaded["head/b"]) == (read, 0)


def test_a_fused_rule_hides_no_later_one(tmp_path):
    table = pt.Conversion({("q", "k"): ("qk", "o -> o", "o"), "k": "key"})
    with raises(ValueError, "not that for 'k'"):
        pt.save(tmp_path / "a.safetensors", {"q": ONES, "k": ONES}, via=table)


def test_a_fused_tensor_is_not_cut_within_an_index_of_its_axis(write):
    """Twelve heads divide by three, but 8 + 2 + 2 of them are no groups of query, key and value."""
    table = pt.Conversion({("q", "k", "v"): ("qkv", "(h n k) d -> d (n h) k", "n")}, n=3)
    like = zeros({"q": (5, 8, 4), "k": (5, 2, 4), "v": (5, 2, 4)})
    with raises(ValueError, "cut 12 at 8, 10", "3 indexes of 'n'"):
        pt.load(write(draw({"qkv": (48, 5)})), like=like, via=table)


@pytest.mark.parametrize("name", ["a.safetensors", "a.safetensors.index.json"])
def test_a_name_that_continues_another_is_saved_as_it_is_loaded(write, tmp_path, name):
    theirs = draw({"fc.weight": 2, "fc.weight.absmax": 1})
    table = pt.Conversion({"w": "fc.weight", "scale": "fc.weight.absmax"})
    model = pt.load(write(theirs), like=zeros({"w": 2, "scale": 1}), via=table)
    pt.save(out := tmp_path / "out" / name, model, via=table)
    assert_holds(*out.parent.glob("*.safetensors"), theirs)
    assert_same(pt.load(out, like=model, via=table), model)
    with raises(ValueError, "fc/weight", "collide"):
        pt.save(tmp_path / "directory", model, via=table)


def test_where_saves_whole_fused_tensors_and_needs_no_rule_for_the_rest(tmp_path):
    table, file = pt.Conversion({("q", "k"): ("qk", "o -> o", "o")}), tmp_path / "a.safetensors"
    tree = {"q": ONES, "k": 2 * ONES, "other": jax.ShapeDtypeStruct((2,), "f4")}
    with raises(ValueError, "out of a fused tensor:\n  k"):
        pt.save(file, tree, via=table, where="q")
    pt.save(file, tree, via=table, where=["q", "k"])
    assert_holds(file, {"qk": np.float32([1, 2])})
