"""Write this folder: what commit 445dcc6 stored for the networks that have since been renamed.

Run it with that commit's source and entry points, never with the present ones.

- `models.json`: for every model and every layer, the entry in `run.json`, the shapes of its arrays,
  and its outputs on random weights.
- Three runs that were interrupted, and in `resumed.json` the loss that each reached when resumed.
"""

import json
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

import zoo
from zoo.registry import LAYERS, MODELS
from zoo.training.identity import entry_to_json

HERE = Path(__file__).parent


def built_in(registry):
    return [name for name in registry.names() if registry.get(name).package == "gated-rnn-zoo"]


def case(name, **options):
    entry = MODELS.get(name)
    options |= {"hidden_size": 6} | ({"layers": 1} if "layers" in entry.options else {})
    blank = jax.eval_shape(lambda: zoo.create_model(name, 3, 2, key=jax.random.key(0), **options))
    rng = np.random.default_rng(0)
    model = jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape).astype(np.float32), blank)
    inputs = rng.normal(size=(5, 3)).astype(np.float32)
    return {
        "model": entry_to_json(entry, entry.resolve(options)),
        "arrays": {
            jax.tree_util.keystr(path, simple=True, separator="."): leaf.shape
            for path, leaf in jax.tree.leaves_with_path(blank)
        },
        "outputs": jax.jit(lambda model: model(inputs))(model).tolist(),
    }


def interrupt(status):
    if status.loss is not None and status.step >= 3:
        os.kill(os.getpid(), signal.SIGINT)


cases = [case(name) for name in built_in(MODELS)]
cases += [case("stack", pattern=name) for name in built_in(LAYERS)]
cases += [case(name, negative=True, expand=2, state_size=5) for name in ("deltanet", "mamba")]
cases += [case("gla", conv_size=0)]
(HERE / "models.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")

RUNS = {
    "gla": {"model": "gla", "optimizer": "soap", "model_options": {"layers": 1}},
    "s5": {"model": "s5", "optimizer": "adam", "model_options": {"layers": 1, "state_size": 4}},
    "stack": {
        "layer": "lru+s5+linear-attention",
        "optimizer": "adam",
        "model_options": {"layers": 3, "linear-attention.heads": 1},
    },
}
losses = {}
for name, settings in RUNS.items():
    settings["model_options"]["hidden_size"] = 4
    out = HERE / name
    with suppress(KeyboardInterrupt):
        zoo.train(
            task="icl-regression", steps=12, eval_size=256, out=out, progress=interrupt, **settings
        )
    with tempfile.TemporaryDirectory() as folder:
        (seed,) = zoo.resume(shutil.copytree(out, Path(folder) / name)).seeds
    losses[name] = seed.eval["loss"]
(HERE / "resumed.json").write_text(json.dumps(losses) + "\n")
print("from", zoo.__file__)
