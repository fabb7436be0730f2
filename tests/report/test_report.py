"""A report's tables, rows and page, and the choice of a learning rate."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from made_runs import STORED, lines, make, score, shift
from markdown_it import MarkdownIt
from support import strict_json, tiered

from zoo.config import SETTINGS
from zoo.report.collect import collect
from zoo.report.comparisons import (
    against,
    against_scored,
    setting,
)
from zoo.report.rows import results, results_csv
from zoo.report.style import literal
from zoo.report.tables import Table, result_tables
from zoo.report.writing import write_report
from zoo.runs.directory import RunDirectory

HOSTILE = "=1+1 <script>document.title='run'</script> $\\oops$ [red](x) *a* _b_ |"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Copies of a stored run. The rate 0.1 is better on validation data, 0.2 on reported data."""
    folder = tmp_path_factory.mktemp("runs")
    table = [
        ("lru-inout", 0.1, 0, 0.4, 0.1),
        ("lru-inout", 0.1, 1, 0.6, 0.1),
        ("lru-inout", 0.2, 0, 0.2, 0.3),
        ("lru-inout", 0.2, 1, 0.2, 0.3),
        (HOSTILE, 0.1, 0, 0.7, 0.7),
        (HOSTILE, 0.1, 1, None, None),
    ]
    for index, (model, rate, seed, loss, validation) in enumerate(table):
        file = shutil.copytree(STORED, folder / str(index)) / "run.json"
        record = json.loads(file.read_text())
        record["model"]["name"], record["seeds"] = model, [seed]
        record["recipe"]["stages"][0]["lr"] = rate
        result = record["result"]["seeds"][0]
        result["seed"], result["status"] = seed, "done" if loss else "diverged"
        result["eval"]["loss"], result["validation"]["loss"] = loss, validation
        file.write_text(json.dumps(record))
    write_report(folder)
    return folder


@pytest.mark.slow
def test_the_rate_is_chosen_on_validation_data_and_failures_are_shown(cli, folder):
    groups = strict_json(cli("report", folder, "--out", "a", "--json").out)["groups"]
    assert [(g["settings"]["lr"], g["chosen_rate"]) for g in groups[:2]] == [
        (0.1, True),
        (0.2, False),
    ]
    out = cli("report", folder, "--out", "b").out
    assert "0.5 ± 0.14" in out and HOSTILE in out and "seed 1 diverged at step 20" in out
    for name in ("scores", "curves", "loss-against-lr"):
        assert Path(f"b/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert Path(f"b/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_the_csv_is_tidy_and_names_stay_text(folder):
    with (folder / "report" / "results.csv").open(newline="") as file:
        rows = [
            r for r in csv.DictReader(file) if (r["predictor"], r["split"]) == ("model", "eval")
        ]
    assert [row["value"] for row in rows] == ["0.4", "0.6", "0.2", "0.2", "0.7", ""]
    assert (rows[-1]["model"], rows[-1]["status"]) == (f"'{HOSTILE}", "diverged")


def test_names_stay_text_in_latex():
    table = Table("50% & more", ["a_b", "x"], [[r"[\input{x}]", "$#~^ --m <é"], ["*", "±1\n\n"]])
    lines = table.latex(["zoo rank\n\\input{x}", "zoo"]).splitlines()
    assert r"\caption{50\% \& more}" in lines
    assert lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")] == [
        r"a\_b & x \\",
        r"\midrule",
        r"{[}\textbackslash{}input\{x\}{]} & \$\#\textasciitilde{}\textasciicircum{} -{}-{}m "
        r"\textless{}\textbackslash{}xe9 \\ % zoo rank\n\input{x}",
        r"{*} & $\pm$1 \\ % zoo",
    ]


def test_names_stay_text_in_markdown(folder):
    text = (folder / "report" / "results.md").read_text()
    page = MarkdownIt("gfm-like", {"linkify": False}).render(text)
    assert "<script>" not in text and f"<td>{html.escape(HOSTILE, quote=False)}</td>" in page


def test_a_repeated_seed_counts_once(tmp_path):
    for name in "ab":
        shutil.copytree(STORED, tmp_path / name)
    with pytest.warns(UserWarning, match="repeat seed 0"):
        (group,) = collect(tmp_path)
    assert len(group.seeds) == 1


def test_a_folder_without_runs(cli):
    assert cli("report", ".").status == cli("report", "absent").status == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_page_stands_alone_in_a_browser(folder, tmp_path):
    # The page forbids scripts, so another page frames it and looks inside.
    shutil.copy(folder / "report" / "index.html", tmp_path)
    (tmp_path / "probe.html").write_text("""<iframe src="index.html" onload="
        const page = this.contentDocument;
        document.body.textContent = JSON.stringify({
            widths: [...page.images].map(image => image.naturalWidth),
            cells: [...page.querySelectorAll('td')].map(cell => cell.textContent),
            outside: page.querySelectorAll('script, link, [href], [src]:not([src^=data])').length,
            problems: page.querySelector('.problems').innerText,
        })"></iframe>""")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/p",
    ]
    dom = subprocess.check_output(
        [*command, (tmp_path / "probe.html").as_uri()], text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert len(seen["widths"]) == 3 and min(seen["widths"]) > 500 and seen["outside"] == 0
    assert HOSTILE in seen["cells"] and "seed 1 diverged" in seen["problems"]


def test_a_best_rate_on_the_edge_is_flagged_in_every_form(folder):
    assert [group.at_edge for group in collect(folder)] == [True, False, False]
    for name in ("results.md", "index.html"):
        assert "on the edge of its grid" in (folder / "report" / name).read_text()


def test_under_a_goal_the_fastest_rate_is_best_and_the_steps_are_shown(tmp_path):
    for lr, step, accuracy in ((0.001, 20, 0.999), (0.01, 8, 0.99), (0.1, 12, 0.995)):
        seeds = (score(accuracy, step=step), score(accuracy, 1, step=step + 2))
        make(tmp_path / str(lr), *seeds, lr=lr, top={"stop_at": "accuracy=0.99"})
    groups = collect(tmp_path)
    assert [(g.chosen, g.at_edge) for g in groups] == [(0, 0), (1, 0), (0, 0)]
    (table,) = result_tables(groups)
    row = dict(zip(table.columns, table.rows[1], strict=True))
    assert (row["steps taken"], row[""]) == ("9 (8–10)", "best lr on validation data")
    assert "until accuracy=0.99" in table.title


def test_a_runs_own_settings_tell_groups_apart(tmp_path):
    tops = {"stop_at": "loss=0.1", "eval_size": 99, "initial": "a"}
    for name, value in tops.items():
        make(tmp_path / name, top={name: value})
    groups = collect(tmp_path)
    assert {g.label() for g in groups} == {f"stack(mamba) {k}={v}" for k, v in tops.items()}
    (panel,) = against(groups, setting("stop_at")).axes
    assert [tick.get_text() for tick in panel.get_xticklabels()] == ["none", "loss=0.1"]


def test_every_setting_of_a_runs_identity_is_a_column():
    row = results(STORED)[0]
    assert SETTINGS.keys() - row.keys() == {"kernels", "tensorboard"}


def test_a_setting_and_a_models_option_of_one_name_are_told_apart(tmp_path):
    for name, (clip, option) in {"a": (1.0, 5), "b": (2.0, 5), "c": (2.0, 6)}.items():
        run = RunDirectory(make(tmp_path / name, clip=option))
        record = run.read()
        run.write(replace(record, recipe=record.recipe.with_stage_fields(clip=clip)))
    assert [group.label() for group in collect(tmp_path)] == [
        "stack(mamba) model.clip=5 clip=1.0",
        "stack(mamba) model.clip=5 clip=2.0",
        "stack(mamba) model.clip=6 clip=2.0",
    ]
    assert {(row["clip"], row["model.clip"]) for row in results(tmp_path)} == {
        (1, 5),
        (2, 5),
        (2, 6),
    }


def test_a_sweep_of_format_1_is_reported_and_a_lost_run_is_named(tmp_path):
    sweep = shutil.copytree(STORED.parents[1] / "format-1-sweep/sweep", tmp_path / "sweep")
    assert [len(group.done) for group in collect(sweep)] == [2, 2]
    shutil.rmtree(lost := next(sweep.glob("elman*seed1")))
    with pytest.warns(UserWarning, match=f"{lost.name} is gone"):
        assert [len(group.done) for group in collect(sweep)] == [1, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_search_shows_each_trial_once(tmp_path, is_finished):
    for lr, accuracy in ((0.001, 0.5), (0.01, 0.9), (0.1, 0.7)):
        make(tmp_path / "trials" / str(lr), score(accuracy), lr=lr)
    unfinished = {} if is_finished else {"result": {"seconds": 0, "seeds": []}}
    make(tmp_path, score(0.9), top={"search": {"centre": 0.01}} | unfinished)
    groups = collect(tmp_path)
    assert [(len(g.seeds), g.chosen) for g in groups] == [(1, False), (1, True), (1, False)]
    assert (groups[1].seeds[0].run_dir == tmp_path) == is_finished
    drawn = lines(against(groups, setting("lr")).axes[0])
    assert drawn["mamba"] == [[0.001, 0.5], [0.01, 0.9], [0.1, 0.7]]


def test_a_shifted_file_without_a_curve(tmp_path):
    document = {"task_options": {"length": 64}, "seeds": [score(0.2)]}
    (make(tmp_path) / "shifted.json").write_text(json.dumps(document))
    groups = collect(tmp_path)
    assert [group.task for group in groups] == ["mqar scored at length=64", "mqar"]
    assert lines(against_scored(groups, ["length"]).axes[0])["mamba"] == [[16, 0.5], [64, 0.2]]


def test_results_are_the_csv_with_real_values(lengths):
    before, rows = sorted(lengths.rglob("*")), results(str(lengths))
    assert sorted(lengths.rglob("*")) == before
    wanted = {"scored.length": 64, "predictor": "model", "split": "eval", "metric": "accuracy"}
    keys = (
        "pattern",
        "value",
        "stderr",
        "measured_state_size",
        "state_size",
        "step",
        "task.length",
    )
    assert [[row[key] for key in keys] for row in rows if row | wanted == row] == [
        ["mamba", 0.3, None, 128, 4, 20, 16],
        ["=lstm", 0.7, None, 128, None, 20, 16],
    ]
    assert sum(row | wanted | {"scored.length": 16} == row for row in rows) == 2
    assert list(csv.DictReader(results_csv(collect(lengths)).splitlines())) == [
        {k: "" if v is None else str(v).replace("=lstm", "'=lstm") for k, v in row.items()}
        for row in rows
    ]


@pytest.mark.slow
def test_results_need_neither_matplotlib_nor_jax():
    code = "import sys; from zoo.report.rows import results; "
    code += "print(results(sys.argv[1])[0]['measured_state_size']); "
    code += "print(*{'matplotlib', 'jax'} & {*sys.modules})"
    out = subprocess.check_output([sys.executable, "-c", code, STORED], text=True, timeout=120)
    assert out.split() == ["6"]


def damaged(document):
    """The document with each part in turn gone, or of another type."""
    yield from (None, 1.5, "x/y", [[]], {"x": {}})
    if isinstance(document, dict):
        for key, value in document.items():
            yield {k: v for k, v in document.items() if k != key}
            yield from (document | {key: part} for part in damaged(value))
    elif isinstance(document, list) and document:
        yield from ([part, *document[1:]] for part in damaged(document[0]))


@pytest.mark.parametrize(
    "name",
    tiered(
        ["a/shifted.json", "a/analysis/analysis.json", "sweep.json"],
        quick=["a/analysis/analysis.json"],
    ),
)
def test_a_file_of_the_wrong_form_is_named_and_the_scores_are_kept(tmp_path, name):
    run = make(tmp_path / "a")
    shift(run, {32: 0.4})
    (run / "analysis").mkdir()
    (run / "analysis/analysis.json").write_text('{"seeds": [{"seed": 0, "verdict": "No."}]}')
    record = json.loads((run / "run.json").read_text())
    point = {k: record[k] for k in ("model", "task", "recipe", "precision", "scan", "footprint")}
    manifest = {"format_version": 3, "runs": ["a", "b"], "points": [point | {"seeds": {"b": [1]}}]}
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))

    def report():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            groups = collect(tmp_path)
        assert result_tables(groups) and results_csv(groups)
        assert [0.5] in [group.values("accuracy") for group in groups]
        return any(str(tmp_path / name) in str(warning.message) for warning in caught)

    assert not report()
    named = []
    for document in damaged(json.loads((tmp_path / name).read_text())):
        (tmp_path / name).write_text(json.dumps(document))
        named.append(report())
    # Some parts may hold anything, but the whole may not.
    assert all(named[:5]) and sum(named) > len(named) / 3


@pytest.mark.parametrize("has_ledger", tiered([True, False], quick=[False]))
def test_a_report_replaces_an_earlier_one_and_spares_the_files_beside_it(
    folder, tmp_path, has_ledger
):
    out = shutil.copytree(folder / "report", tmp_path / "out")
    (out / "notes.png").write_text("mine")
    if not has_ledger:
        (out / ".zoo-files").unlink()
    write_report(STORED, out)
    assert "0.2" not in {row["lr"] for row in csv.DictReader((out / "results.csv").open())}
    assert (out / "notes.png").read_text() == "mine"


def test_runs_are_found_wherever_they_lie(tmp_path):
    places = ["sweep/listed", "sweep/listed/inner", "sweep/other", "sweep/more/deep", "sweep"]
    for index, place in enumerate(places):
        make(tmp_path / place, width=index)
    (tmp_path / "sweep/sweep.json").write_text('{"format_version": 3, "runs": ["listed"]}')
    found = [trial.run_dir for group in collect(tmp_path) for trial in group.seeds]
    assert sorted(found) == sorted(tmp_path / place for place in places)


def test_findings_and_scores_of_earlier_weights_are_left_out(tmp_path):
    run = make(tmp_path, *(score(0.5, seed) for seed in range(3)))
    (run / "analysis").mkdir()
    for name in ("seed-1-new.png", "seed-1-old.png"):
        (run / "analysis" / name).touch()
    findings = [
        {"seed": 0, "step": 1, "verdict": "Of step 1."},
        {"seed": 1, "step": 20, "verdict": "Of the end.", "figures": ["seed-1-new.png"]},
        {"seed": 2, "verdict": "Of no step."},
    ]
    (run / "analysis/analysis.json").write_text(json.dumps({"seeds": findings}))
    curve = [
        {"options": {"length": 32}, "seeds": [score(0.1, 0, step=1), score(0.2, 1)]},
        {"options": {"length": 64}, "seeds": [score(0.3, 0, step=1)]},
    ]
    (run / "shifted.json").write_text(json.dumps({"task_options": {}, "curve": curve}))
    with pytest.warns(UserWarning, match="not the final ones"):
        scored, _ = write_report(run).groups
    assert scored.values("accuracy") == [0.2] and "seed 0 is not scored" in scored.problems[0]
    page = (run / "report/index.html").read_text()
    assert [entry["verdict"] in page for entry in findings] == [False, True, True]
    assert "seed-1-new" in page and "seed-1-old" not in page


def test_the_share_of_repeated_sequences_stands_beside_the_score(tmp_path):
    shares = {"many": (0.16, 0.18), "edge": (0.01, 0.01), "few": (0.009, None)}
    for layer, own in shares.items():
        make(tmp_path / layer, *(score(0.5, i, repeated=x) for i, x in enumerate(own)), layer=layer)
    shift(tmp_path / "many", {32: 0.4, 64: 0.3})
    groups = collect(tmp_path)
    scores, curve = result_tables(groups)
    assert {row[0]: row[-1] for row in scores.rows[:3]} == {
        "stack(many)": "17% of held-out sequences repeat training ones",
        "stack(edge)": "1% of held-out sequences repeat training ones",
        "stack(few)": "",
    }
    assert curve.rows[0][1:4] == ["0.5 ± 0 (17% repeated)", "0.4", "0.3"]
    rows = csv.DictReader(results_csv(groups).splitlines())
    assert {row["repeated"] for row in rows} == {"0.16", "0.18", "0.01", "0.009", ""}


@pytest.mark.parametrize("status", ["invalid", "diverged", "yet-to-be-invented"])
def test_a_seed_that_is_not_done_has_no_score_and_cannot_win(tmp_path, status):
    make(tmp_path / "a", score(0.5), lr=0.01)
    make(tmp_path / "b", score(0.99, status=status, error="the cause."), lr=0.1)
    groups = collect(tmp_path)
    assert [(g.chosen, g.values("accuracy")) for g in groups] == [(True, [0.5]), (False, [])]
    text = result_tables(groups)[0].markdown()
    assert f"seed 0 {status}" in text and "the cause." in text
    assert "0.99" not in text + results_csv(groups)


@pytest.mark.filterwarnings("error")
def test_any_file_name_is_reported(tmp_path):
    latin, katakana = os.fsdecode(b"caf\xe9"), "モデル"
    for name in (latin, katakana):
        make(tmp_path / latin / name, layer=f"{name}.py:Mine")
    out = write_report(tmp_path / latin).folder
    for name in ("index.html", "results.csv", "results.md"):
        text = (out / name).read_text("utf-8")
        assert katakana in text and "udce9.py" in text
    assert literal(f"{katakana} é η*") == r"\u30e2\u30c7\u30eb é η*"
