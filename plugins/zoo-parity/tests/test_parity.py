import jax
import pytest

import zoo


def test_is_found_by_name_and_keeps_the_contract():
    zoo.testing.check_task("parity")


def test_the_target_flips_at_each_one():
    example = zoo.create_task("parity", key=jax.random.key(0), length=40).sample(jax.random.key(1))
    odd = False
    for bit, target in zip(example.inputs[:, 1].tolist(), example.targets.tolist(), strict=True):
        odd ^= bit == 1
        assert target == odd


@pytest.mark.slow
def test_a_gru_learns_it_and_carries_on_past_its_training_length(tmp_path):
    run = zoo.train("gru", "parity", model_options={"hidden_size": 8}, steps=600, out=tmp_path)
    longer = zoo.evaluate(run.run_dir, task_options={"length": 64})
    assert longer.seeds[0].eval["accuracy"] > 0.95
    assert longer.seeds[0].baselines["chance"]["accuracy"] == 0.5
