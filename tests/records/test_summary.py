"""The table of each score's lowest and highest value."""

from helpers import level_trainer, zeros


def test_the_summary_has_the_extremes_with_test_sets_merged_in(capfd):
    trainer = level_trainer(rows=2, valid=zeros(2), progress=True)
    result = trainer.fit(3)
    assert result.summary() in capfd.readouterr().out
    evaluation = trainer.evaluate_all({"test": zeros(2)})
    assert capfd.readouterr().out == "test  loss -6.0000\n"
    summary = result.summary()
    assert summary.rows == [
        ("train", "loss", -4.5, 3, -0.5, 1),
        ("valid", "loss", -6, 3, -2, 1),
        ("test", "loss", -6, 3, -6, 3),
    ]
    assert summary.splitlines()[0] == "Level with 1 parameter; 3 epochs, best 3"
    assert summary == evaluation.summary()
