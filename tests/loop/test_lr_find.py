"""The learning rate finder."""

from helpers import (
    hook,
    net_trainer,
    same_bits,
    weights_of,
)


def test_lr_find_leaves_no_trace(tmp_path):
    plain, trainer = (
        net_trainer(0.2),
        net_trainer(0.2, directory=tmp_path / "run", callbacks=[hook(on_fit_begin=print)]),
    )
    sweep = trainer.lr_find(end_lr=1e30)
    assert not (tmp_path / "run").exists()
    assert sweep.lrs[0] == 1e-7 < sweep.suggestion < 3
    assert len(sweep.plot().lines[0].get_xdata()) == len(sweep.losses) < 100
    assert trainer.fit(2).history == plain.fit(2).history
    assert same_bits(weights_of(trainer.model.module), weights_of(plain.model.module))
