"""How `arrays` reads its file, and the files that it and `text` refuse."""

import io
import os
import struct
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest
from data_files import (
    BITS,
    IDS,
    LABELS,
    LAST,
    MASK,
    ONES,
    RNG,
    ROWS,
    VECTORS,
    WALK,
    WORDS,
    N,
    T,
    changed,
    parts,
)
from support import KEY

import zoo
from zoo.task import validate_example
from zoo_tasks.arrays import Arrays
from zoo_tasks.text import Text


@pytest.mark.parametrize("factory", [Text, Arrays])
def test_tasks_share_their_arrays_until_the_file_changes(tmp_path, monkeypatch, factory):
    # Tests check annotations, but a user's direct call is not checked.
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)
    np.savez(path := tmp_path / "data.npz", inputs=ROWS, targets=VECTORS)
    eqx.filter_eval_shape(lambda key: factory(key=key, path=path), KEY)
    traced = eqx.filter_jit(lambda key: factory(key=key, path=path))(KEY)
    first, second = factory(key=KEY, path=path), factory(key=jax.random.key(1), path=str(path))
    leaves = [jax.tree.leaves(task) for task in (first, second)]
    assert all(a is b and isinstance(a, jax.Array) for a, b in zip(*leaves, strict=True))
    assert eqx.tree_equal(first, traced)
    (copy := tmp_path / "copy").write_bytes(path.read_bytes())
    assert eqx.tree_equal(first, factory(key=KEY, path=copy))
    np.savez(path, inputs=ROWS[1:], targets=VECTORS[1:])
    assert not eqx.tree_equal(first, factory(key=KEY, path=path))


def at_the_end(targets):
    return np.concatenate([np.zeros((N, T - 1, *targets.shape[1:]), int), targets[:, None]], 1)


# What is saved in place of ROWS and VECTORS, and what is read where that differs.
FORMS = {
    "float64": ({}, {}),
    "float16": ({"inputs": ROWS.astype("f2"), "targets": VECTORS.astype("f2")}, {}),
    "compressed": ({"save": np.savez_compressed}, {}),
    "fortran": ({"inputs": np.asfortranarray(ROWS), "targets": np.asfortranarray(VECTORS)}, {}),
    "big-endian": ({"inputs": ROWS.astype(">f4"), "targets": LABELS.astype(">i2")}, {}),
    **{
        kind: ({"inputs": IDS.astype(kind), "targets": LABELS.astype(kind)}, {})
        for kind in ("int8", "uint8", "int64", "uint64")
    },
    "top of uint8": ({"inputs": changed(IDS, 255).astype("u1")}, {}),
    "bool": ({"inputs": BITS, "targets": ~BITS, "weights": MASK}, {"targets": ~BITS & MASK}),
    "integer features": ({"inputs": (ROWS * 9).astype(int)}, {"inputs": np.trunc(ROWS * 9)}),
    "no last axis": (
        {"inputs": ROWS[..., 0], "targets": VECTORS[..., 0], "weights": ONES},
        {"inputs": ROWS[..., :1], "targets": VECTORS[..., :1]},
    ),
    "labels with a last axis": ({"targets": LABELS[..., None]}, {"targets": LABELS}),
    **{
        name: ({"targets": saved}, {"targets": at_the_end(read), "weights": LAST})
        for name, saved, read in (
            ("one label", LABELS[:, 0], LABELS[:, 0]),
            ("a column of labels", LABELS[:, :1], LABELS[:, 0]),
            ("one number", VECTORS[:, 0, 0], VECTORS[:, 0, :1]),
            ("one vector", VECTORS[:, 0], VECTORS[:, 0]),
            ("one vector as long as time", VECTORS[:, None, :, 0], VECTORS[..., 0]),
        )
    },
    "float bits": (
        {"inputs": BITS * 1.0, "targets": MASK * 1.0},
        {"inputs": BITS, "targets": MASK},
    ),
    "float ids, chosen": (
        {
            "inputs": IDS * 1.0,
            "targets": LABELS * 1.0,
            "options": {"inputs": "tokens", "targets": "classes"},
        },
        {},
    ),
    "integer quantities, chosen": (
        {
            "inputs": IDS * 811,
            "targets": LABELS * 811,
            "options": {"inputs": "features", "targets": "values"},
        },
        {"inputs": IDS[..., None] * 811, "targets": LABELS[..., None] * 811},
    ),
    "signed integers": (
        {"inputs": IDS - 4, "targets": LABELS - 2},
        {"inputs": IDS[..., None] - 4, "targets": LABELS[..., None] - 2},
    ),
    "whole floats that drift": ({"targets": WALK * 1.0}, {"targets": WALK[..., None]}),
    "a large shared vocabulary": ({"inputs": WORDS[:, :-1], "targets": WORDS[:, 1:]}, {}),
    "one-hot floats": ({"targets": np.eye(4)[LABELS]}, {"targets": LABELS}),
    "one-hot integers": ({"targets": np.eye(4, dtype=int)[LABELS]}, {"targets": LABELS}),
    "one one-hot label": (
        {"targets": np.eye(4)[LABELS[:, 0]]},
        {"targets": at_the_end(LABELS[:, 0]), "weights": LAST},
    ),
    "a running sum": (
        {"targets": ROWS[..., 0].cumsum(1)},
        {"targets": ROWS[..., :1].cumsum(1)},
    ),
    "as long as time, chosen": (
        {"targets": VECTORS[..., 0], "options": {"targets_per": "sequence"}},
        {"targets": at_the_end(VECTORS[..., 0]), "weights": LAST},
    ),
    "by dtype": (
        {
            "inputs": IDS * 1.0,
            "targets": MASK * 1.0,
            "options": {"inputs": "dtype", "targets": "dtype", "targets_per": "position"},
        },
        {"inputs": IDS[..., None], "targets": MASK[..., None]},
    ),
    "a weight per sequence": (
        {"weights": np.arange(1, N + 1)},
        {"weights": ONES.cumsum(0)},
    ),
    "one label and its weight": (
        {"targets": LABELS[:, 0], "weights": 2.0 * LAST},
        {"targets": at_the_end(LABELS[:, 0])},
    ),
    "unscored -100": (
        {"targets": np.where(MASK, LABELS, -100), "weights": MASK},
        {"targets": LABELS * MASK},
    ),
    "unscored NaN": (
        {"targets": np.where(MASK[..., None], VECTORS, np.nan), "weights": MASK / 2},
        {"targets": VECTORS * MASK[..., None]},
    ),
}


@pytest.mark.parametrize(("saved", "read"), FORMS.values(), ids=FORMS)
def test_arrays_are_read_as_users_mean_them(arrays, saved, read):
    saved = {"inputs": ROWS, "targets": VECTORS} | saved
    task, wanted = arrays(**saved), {"weights": ONES} | saved | read
    batches = parts(task)
    validate_example(task, jax.tree.map(lambda x: jnp.asarray(x[0]), batches[0]))
    names, found = ("inputs", "targets", "weights"), jax.tree.map(lambda *x: np.vstack(x), *batches)

    def sequences(fields):
        flat = [np.reshape(x, (len(x), -1)).astype(np.float32) for x in fields]
        return set(map(tuple, np.hstack(flat).tolist()))

    assert sequences(getattr(found, n) for n in names) == sequences(wanted[n] for n in names)
    for name, size in (("inputs", task.in_size), ("targets", task.out_size)):
        array, indices = wanted[name], wanted[name].ndim == 2
        assert size == (int(array.max()) + 1 if indices else array.shape[2])
        assert getattr(found, name).dtype == (np.int32 if indices else np.float32)
    assert isinstance(task.objective, zoo.CrossEntropy) == (wanted["targets"].ndim == 2)
    assert task.scored_suffix == (None if found.weights[:, :-1].any() else 1)


def test_few_scored_positions_are_declared(arrays):
    weights = changed(np.eye(T)[np.arange(N) % T], 1)
    assert arrays(inputs=IDS, targets=LABELS, weights=weights).max_scored == 2
    assert arrays(inputs=IDS, targets=LABELS).max_scored is None


def test_classes_count_whether_or_not_they_occur_and_may_be_probabilities(arrays):
    task = arrays(inputs=IDS, targets=np.eye(7)[LABELS])
    assert task.summary().endswith("token ids from 0 to 8. Each position has one of 7 classes.")
    soft = np.broadcast_to([0.25, 0.75], (N, T, 2))
    task = arrays(inputs=IDS, targets=soft, options={"targets": "classes"})
    assert isinstance(task.objective, zoo.CrossEntropy) and (task.test.targets == soft[:4]).all()
    found = np.exp(task.baselines()["frequencies"](jnp.zeros((1, 9))))
    np.testing.assert_allclose(found, soft[0, :1], atol=0.01)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"inputs": IDS + 1}, "'inputs' holds 9, but the model knows only 0 to 8"),
        ({"inputs": ROWS}, "token ids have the shape"),
        ({"targets": ROWS}, "vectors of size 3, but the model's have size 2"),
        ({"inputs": IDS[:1], "targets": VECTORS[:1]}, "one sequence"),
    ],
)
def test_another_file_must_fit_the_model(arrays, tmp_path, saved, cause):
    np.savez(other := tmp_path / "other.npz", **{"inputs": IDS, "targets": VECTORS} | saved)
    with pytest.raises(zoo.ZooError, match=f"other.npz: .*{cause}"):
        arrays(inputs=IDS, targets=VECTORS).for_scoring({"path": other})


def test_another_file_that_repeats_training_sequences_is_told(arrays, tmp_path):
    np.savez(other := tmp_path / "other.npz", inputs=IDS[::-1], targets=VECTORS)
    with pytest.warns(UserWarning, match="32 of the 40 sequences of other.npz repeat"):
        arrays(inputs=IDS, targets=VECTORS).for_scoring({"path": other})


def test_constant_baselines_come_from_the_training_part_and_sizes_from_the_file(arrays):
    weights = RNG.random((N, T)) * MASK
    task = arrays(inputs=IDS, targets=VECTORS, weights=weights)
    held_out = np.vstack([batch.inputs for batch in parts(task)[1:]])
    kept = ~(IDS[:, None] == held_out[None]).all(-1).any(1)
    mean = np.average(VECTORS[kept].reshape(-1, 2), 0, weights[kept].ravel())
    np.testing.assert_allclose(task.baselines()["mean"](jnp.zeros((T, 9))), [mean] * T, 1e-5)

    labels = np.where(kept[:, None], LABELS, 7)
    task = arrays(inputs=IDS, targets=labels, weights=weights)
    shares = np.array([weights[labels == c].sum() for c in range(4)]) / weights[kept].sum()
    counts = np.pad(shares * MASK[kept].sum(), (0, 4)) + 4 / 8
    found = np.exp(task.baselines()["frequencies"](jnp.zeros((T, 9))))
    np.testing.assert_allclose(found, [counts / counts.sum()] * T, 1e-5)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"targets": None}, "no array named 'targets'"),
        ({"targets": None, "target": VECTORS}, "unknown array 'target'.*Did you mean 'targets'"),
        ({"weight": ONES}, "Did you mean 'weights'"),
        ({"inputs": ROWS[:, 0, 0]}, r"'inputs' must have the shape.*\(40,\)"),
        ({"inputs": ROWS[:, :0]}, "no empty axis"),
        ({"targets": VECTORS[..., None]}, "1 to 3 axes"),
        ({"targets": VECTORS[1:]}, "disagree in length.*40 sequences"),
        ({"targets": np.float64(1)}, "disagree in length"),
        ({"targets": VECTORS[:, 1:]}, "disagree in length"),
        ({"targets": LABELS[:, 1:]}, "disagree in length"),
        ({"inputs": ROWS[..., 0], "targets": ROWS[:, 1:, 0]}, r"disagree.*\(40, 1, 5\)"),
        ({"weights": ONES[1:]}, "disagree in length"),
        ({"weights": ONES[:, 1:]}, "'weights' must have the shape"),
        ({"targets": LABELS[:, 0], "weights": MASK}, "scores an earlier one"),
        ({"inputs": IDS * 1.0}, "from 0 to 8 as float64.*inputs=tokens.*inputs=features"),
        ({"inputs": IDS * 811}, "inputs=tokens.*inputs=features"),
        ({"targets": LABELS * 1.0}, "targets=classes.*targets=values"),
        ({"targets": 2.0 * BITS - 1}, "targets=classes.*targets=values"),
        ({"targets": IDS[:, 0] * 811}, "to 6,488 as int64.*targets=classes.*targets=values"),
        ({"targets": WALK // 8}, "targets=classes.*targets=values"),
        ({"targets": np.eye(4)[LABELS] * 0.8 + 0.05}, "targets=classes.*targets=values"),
        ({"targets": VECTORS[..., 0]}, "targets_per=position.*targets_per=sequence"),
        ({"targets": np.eye(T)[LABELS[:, 0]]}, "targets_per=position.*targets_per=sequence"),
        ({"inputs": ROWS[..., 0], "targets": ROWS[:, ::-1, 0]}, "targets_per=position"),
        ({"options": {"inputs": "tokens"}}, "token ids have the shape"),
        ({"inputs": IDS / 2, "options": {"inputs": "tokens"}}, "must be a whole number"),
        ({"options": {"targets": "classes"}}, "one-hot or hold probabilities"),
        ({"test_inputs": ROWS}, "no array named 'test_targets'"),
        ({"test_inputs": ROWS[:, 1:], "test_targets": VECTORS}, r"'test_inputs'.*\(40, 6, 3\)"),
        ({"test_inputs": ROWS, "test_targets": VECTORS[1:]}, "'test_targets' must have the shape"),
        ({"test_inputs": ROWS, "test_targets": VECTORS}, r"too few training .*\(0 of 80\)"),
        ({"val_inputs": ROWS}, "Did you mean 'validation_inputs'"),
        ({"inputs": changed(ROWS, np.nan)}, "'inputs' must be finite, but sequence 3 holds NaN"),
        ({"targets": changed(VECTORS, -np.inf)}, "'targets' must be finite.*-inf"),
        ({"weights": changed(ONES, np.nan)}, "'weights' must be finite"),
        ({"inputs": changed(ROWS, 1e39)}, "'inputs' must fit in float32"),
        ({"inputs": changed(IDS, -1)}, "token id in 'inputs' must not be negative"),
        ({"targets": changed(LABELS, -100)}, "holds -100.*give it 0 in 'weights'"),
        ({"targets": changed(LABELS, 2**32)}, "label in 'targets' must be below"),
        ({"inputs": changed(IDS, 2**18)}, "limit of 262,144"),
        ({"weights": 0 * ONES}, "all zero"),
        ({"weights": changed(ONES, -1)}, "'weights' must not be negative"),
        ({"weights": changed(0 * ONES, 1)}, "nothing is scored in the .* split"),
        ({"inputs": ROWS[:9], "targets": VECTORS[:9]}, "too few sequences"),
        ({"inputs": ROWS[np.arange(N) % 4]}, "4 distinct among 40"),
        ({"inputs": ROWS * 1j}, "'inputs' holds complex"),
        ({"targets": LABELS.astype(str)}, "'targets' holds strings"),
        ({"inputs": ROWS.astype(object)}, "'inputs' holds pickled Python objects"),
    ],
)
def test_bad_arrays_are_refused_with_their_cause(arrays, saved, cause):
    saved = {"inputs": ROWS, "targets": VECTORS} | saved
    with pytest.raises(zoo.ZooError, match=f"data.npz: .*{cause}"):
        arrays(**{name: array for name, array in saved.items() if array is not None})


def as_bytes(save, *arguments, **named):
    save(file := io.BytesIO(), *arguments, **named)
    return file.getvalue()


def headers_only(file, shape, descr):
    header = {"shape": shape, "descr": descr, "fortran_order": False}
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("inputs.npy", "targets.npy"):
            archive.writestr(name, as_bytes(np.lib.format.write_array_header_1_0, header))


NPZ = as_bytes(np.savez_compressed, inputs=ROWS, targets=VECTORS)
# Where the zip directory gives the last array's uncompressed size.
SIZE = NPZ.rindex(b"PK\x01\x02") + 24
BAD_FILES = {
    "bare": (as_bytes(np.save, ROWS), r"bare \.npy"),
    "csv": (b"1,2,3\n", r"not an \.npz"),
    "cut": (NPZ[:-100], "cut short"),
    "overwritten": (NPZ[:500] + bytes(50) + NPZ[550:], "damaged"),
    "no values": (as_bytes(headers_only, (N, T), "<f4"), "damaged"),
    "large": (NPZ[:SIZE] + struct.pack("<I", 2**31) + NPZ[SIZE + 4 :], "past the limit"),
    "a huge shape": (as_bytes(headers_only, (2**30, 2**20), "|u1"), "damaged"),
}


@pytest.mark.parametrize(("content", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_what_is_no_sound_npz_is_refused(tmp_path, content, cause):
    (path := tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(zoo.ZooError, match=cause):
        zoo.create_task("arrays", key=KEY, path=path)


def test_the_size_limit_counts_narrow_types_as_32_bits(arrays, monkeypatch):
    monkeypatch.setattr("zoo_tasks.arrays.MAX_BYTES", 1500)
    with pytest.raises(zoo.ZooError, match="take 1,920 bytes in memory, past the limit"):
        arrays(inputs=IDS.astype("u1"), targets=LABELS.astype("u1"))


@pytest.mark.parametrize("name", ["text", "arrays"])
def test_files_that_cannot_be_read_are_refused(tmp_path, name):
    def refusal(path):
        with pytest.raises(zoo.ZooError) as caught:
            zoo.create_task(name, key=KEY, path=path)
        assert str(path) in str(caught.value)
        return str(caught.value)

    path = tmp_path / "data"
    assert "does not exist" in refusal(path)
    assert "a folder" in refusal(tmp_path)
    os.mkfifo(tmp_path / "named")
    assert "a pipe" in refusal(tmp_path / "named")
    path.touch()
    assert "is empty" in refusal(path)
    os.truncate(path, 10**9 + 1)
    assert "past the limit of 1,000,000,000" in refusal(path)


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads every file")
@pytest.mark.parametrize("name", ["text", "arrays"])
def test_a_file_without_permission_is_refused(tmp_path, name):
    (path := tmp_path / "data").write_bytes(NPZ)
    path.chmod(0)
    with pytest.raises(zoo.ZooError, match=r"cannot read .*Permission denied"):
        zoo.create_task(name, key=KEY, path=path)
