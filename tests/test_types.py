"""What a user's type checker sees."""

import os
import re

from tests.helpers import python

PROGRAM = """
import jax
import paramtree as pt

def net(s: pt.Scope, x: jax.Array, *, scale: float = 1.0) -> dict[str, jax.Array]:
    return {"y": scale * pt.layers.dense(s, x, 2)}

def loss(s: pt.Scope, x: jax.Array) -> tuple[jax.Array, int]:
    return net(s, x)["y"].sum(), 1

def plain(params: dict[str, jax.Array], x: jax.Array) -> pt.Result:
    return pt.Result(params["w"] @ x, state={"mean": x})

key, x = jax.random.key(0), jax.numpy.ones(3)
params = pt.init(net, key, x)
opt = pt.Optimizer(pt.optim.adam(0.1))
step = opt.minimize(loss, has_aux=True)
state, result = step(opt.init(params), x)

reveal_type(params)  # Params
reveal_type(pt.apply(net, params, x, scale=2.0))  # dict[str, Array]
reveal_type(pt.run(net, params, x))  # Result[dict[str, Array], None]
reveal_type(pt.run(net, params, x).out)  # dict[str, Array]
reveal_type(state)  # TrainState[Params]
reveal_type(state.params)  # Params
reveal_type(step(opt.init(pt.pack(params)), x)[0].params)  # Packed
reveal_type(result.loss)  # Array
reveal_type(result.aux)  # int
reveal_type(pt.polyak({"w": x}, source=params, tau=0.5))  # dict[str, Array]
reveal_type(pt.load("f"))  # Params
reveal_type(pt.load("f", like=pt.specs(net, x)))  # Params
reveal_type(pt.load("f", like=state))  # TrainState[Params]
reveal_type(pt.load("f", like={"w": x}))  # dict[str, Array]
own = opt.minimize(plain, scope=False, metrics=lambda grads, updates: grads["w"])
reveal_type(own(opt.init({"w": x}), x)[0])  # TrainState[dict[str, Array]]
own(state, "wrong")  # arg-type
pt.init(net, key, "wrong")  # arg-type
pt.apply(net, params)  # call-arg
pt.run(net, params, x, scale="wrong")  # arg-type
step(state, "wrong")  # arg-type
step(params, x)  # arg-type
"""


def test_a_type_checker_follows_the_users_own_types(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    flags = "--strict", f"--cache-dir={os.devnull}"
    printed = python("-m", "mypy", *flags, "program.py", cwd=tmp_path, check=False).stdout
    finding = r'^program.py:(\d+): (?:note: Revealed type is "(.*)"|error: .*\[([\w-]+)\])$'
    found = {
        int(line): re.sub(r"(\w+\.)+", "", revealed or error)
        for line, revealed, error in re.findall(finding, printed, re.MULTILINE)
    }
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {n: line.split("  # ")[1] for n, line in lines if "  # " in line}, printed
