"""What a report's figures draw."""

import json
from dataclasses import replace

import numpy as np
import pytest
from made_runs import STORED, lines, make, score, shift

from zoo.errors import ZooError
from zoo.report.collect import collect
from zoo.report.comparisons import (
    STATE_SIZE,
    against,
    against_position,
    against_scored,
    learning_curves,
    setting,
    standard_figures,
)
from zoo.report.curves import learning_curve, save_scored_curve, scored_curve
from zoo.report.tables import result_tables
from zoo.runs.directory import RunDirectory
from zoo.runs.result import Result
from zoo.runs.schema import ScoredSetting, SeedResult


def stars(panel):
    own = (line for line in panel.lines if line.get_marker() == "*")
    return [point for line in own for point in line.get_xydata().tolist()]


def test_learning_curves_show_validation_and_the_best_step(tmp_path):
    rows = [
        {"seed": 0, "step": step, "loss": loss, "validation_loss": v, "validation_accuracy": a}
        for step, loss, v, a in ((5, 0.9, 0.8, 0.2), (10, None, 0.4, 0.6), (20, 0.1, 0.7, 0.3))
    ]
    result = score(0.5, best_step=10)
    (make(tmp_path, result) / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    losses, accuracies = [[5, 0.8], [10, 0.4], [20, 0.7]], [[5, 0.2], [10, 0.6], [20, 0.3]]
    panels = learning_curves(collect(tmp_path)).axes
    assert [lines(p)["mamba"] for p in panels] == [[[5, 0.9], [20, 0.1]], losses, accuracies]
    assert [stars(panel) for panel in panels] == [[], [[10, 0.4]], [[10, 0.6]]]
    panels = learning_curve([SeedResult(**result)], rows, "").axes
    assert [lines(p)["seed 0: loss 0.5, accuracy 0.5"] for p in panels] == [losses, accuracies]
    assert [stars(panel) for panel in panels] == [[[10, 0.4]], [[10, 0.6]]]
    assert [[10, 0.5]] in [line.get_xydata().tolist() for line in panels[1].lines]
    assert len(learning_curves(collect(STORED)).axes) == 1


def test_a_line_per_model_through_its_state_sizes_at_each_ones_best_rate(tmp_path):
    for layer, factor in (("mamba", 16), ("a/b/mine.py:Mine", 1), ("a/c/mine.py:Mine", 2)):
        for width, best in ((8, 0.1), (32, 0.01)):
            for lr in (0.01, 0.1):
                path, seed = tmp_path / f"{factor}-{width}-{lr}", score((lr == best) * width / 40)
                make(path, seed, layer=layer, lr=lr, state=factor * width, width=width, depth=2)
    (panel,) = against(collect(tmp_path), STATE_SIZE).axes
    assert lines(panel) == {
        "mamba": [[128, 0.2], [512, 0.8]],
        "b/mine.py:Mine": [[8, 0.2], [32, 0.8]],
        "c/mine.py:Mine": [[16, 0.2], [64, 0.8]],
        "chance: 0.1": [[0, 0.1], [1, 0.1]],
    }
    assert (panel.get_xscale(), panel.get_ylabel()) == ("log", "held-out accuracy")


def test_baselines_follow_a_swept_option_of_the_task(tmp_path):
    for pairs in (2, 4):
        make(tmp_path / str(pairs), score(0.9, chance=1 / pairs), task={"pairs": pairs})
    (panel,) = against(collect(tmp_path), setting("task.pairs")).axes
    assert lines(panel) == {"mamba": [[2, 0.9], [4, 0.9]], "chance": [[2, 0.5], [4, 0.25]]}


def test_one_panel_and_one_table_hold_every_scored_length(lengths):
    groups = collect(lengths)
    figures = standard_figures(groups)
    assert {name: len(figure.axes) for name, figure in figures.items()} == dict.fromkeys(
        ["scores", "curves", "accuracy-against-scored-length", "loss-against-scored-length"], 1
    )
    assert lines(figures["accuracy-against-scored-length"].axes[0]) == {
        "mamba": [[16, 0.9], [32, 0.6], [64, 0.3]],
        "=lstm": [[16, 0.8], [32, 0.75], [64, 0.7]],
        "chance": [[16, 0.1], [32, 1 / 32], [64, 1 / 64]],
        "trained at length=16": [[16, 0], [16, 1]],
    }
    _, table = result_tables(groups)
    assert table.columns[1:4] == ["length=16 (trained)", "length=32", "length=64"]
    assert table.rows[0] == ["stack(mamba)", "0.9", "0.6", "0.3", ""]


def test_accuracy_by_position_is_the_median_seeds(tmp_path):
    by_position = {
        seed: {"label": "position", "model": [1, 1], "baselines": {}, "accuracy": [1, last]}
        for seed, last in enumerate((0.1, 0.2, 0.9))
    }
    seeds = [score(0.5, seed) for seed in by_position]
    make(tmp_path, *seeds, top={"result": {"seeds": seeds, "by_position": by_position}})
    drawn = lines(against_position(collect(tmp_path)).axes[0])
    assert drawn["mamba"] == [[1, 1], [2, 0.2]] and drawn["training length"][0][0] == 16


def test_the_curve_of_one_run_has_a_panel_per_option_that_varies(tmp_path):
    lost = score(0, 2, status="diverged")
    curve = [
        {
            "options": {"length": n, "pairs": k, "vocab_size": 8},
            "seeds": [score(k / n), score(3 * k / n, 1), lost],
        }
        for n in (32, 64)
        for k in (2, 4)
    ]
    task = {"pairs": 2, "vocab_size": 8}
    run = RunDirectory(make(tmp_path, score(0.5), score(0.7, 1), lost, task=task))
    result = replace(Result.of(run, [], 0), curve=curve)
    length, pairs = scored_curve(run.read(), [ScoredSetting(**point) for point in curve]).axes
    assert lines(length)["pairs=2 (1 seed lost)"] == [[16, 0.6], [32, 0.125], [64, 0.0625]]
    assert lines(length)["pairs=4 (1 seed lost)"] == [[32, 0.25], [64, 0.125]]
    assert lines(pairs)["length=32 (1 seed lost)"] == [[2, 0.125], [4, 0.25]]
    assert {"trained at length=16", "chance pairs=2"} <= lines(length).keys()
    dots = [line.get_xydata().tolist() for line in pairs.lines if line.get_marker() == "."]
    assert dots[0] == [[2, 2 / 32], [2, 6 / 32], [4, 4 / 32], [4, 12 / 32]]
    save_scored_curve(replace(result, curve=curve[:1]), tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ZooError, match="that ends in"):
        save_scored_curve(result, tmp_path / "curve")


@pytest.mark.parametrize(("models", "depths"), [(40, 1), (8, 5), (3, 1)])
def test_curves_differ_and_their_legend_fits(tmp_path, models, depths):
    for model, depth in np.ndindex(models, depths):
        layer = f"/far/away/{'long_' * (model % 13)}{model}.py:Layer"
        shift(make(tmp_path / f"{model}-{depth}", layer=layer, depth=depth), {32: 0.4})
    figure = against_scored(collect(tmp_path), ["length"])
    figure.draw_without_rendering()
    (panel,), count = figure.axes, models * depths
    curves = [line for line in panel.lines if line.get_marker() != "None"]
    looks = [(c.get_color(), str(c._unscaled_dash_pattern), c.get_marker()) for c in curves]
    # No two share two of the three, so that each is told apart without its colour, too.
    for kept in ((0, 1), (0, 2), (1, 2)):
        assert len({tuple(look[i] for i in kept) for look in looks}) == count
    labels = {text.get_text() for text in panel.get_legend().get_texts()}
    assert len(labels) == count + 2 and not any("/" in x or "stack" in x for x in labels)
    everything = panel.get_tightbbox()
    assert figure.bbox.contains(*everything.p0) and figure.bbox.contains(*everything.p1)
    assert not panel.get_legend().get_window_extent().overlaps(panel.bbox)
    assert panel.bbox.size / figure.dpi == pytest.approx([4.8, 3.3])


@pytest.mark.filterwarnings("error")
def test_figures_of_runs_that_all_diverged_say_so(tmp_path):
    lost = score(0, status="diverged", step=1, eval={}, validation={}, baselines={})
    for width in (8, 256):
        make(tmp_path / str(width), lost, state=width, width=width)
    figures = standard_figures(collect(tmp_path)) | {
        "run": learning_curve([SeedResult(**lost)], [], "")
    }
    for figure in figures.values():
        figure.draw_without_rendering()
    assert lines(figures["loss-against-state-size"].axes[0]) == {"mamba (2 seeds lost)": []}
    assert "seed 0: diverged at step 1" in lines(figures["run"].axes[0])
