import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardmill import Loader, ShardmillError
from tests.loader.frameworks.helpers import rows, unbroken

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:lightning"),
]

SIZE = {"seq_len": 32, "batch_size": 6}
PASS = SIZE | {"split": "val", "epochs": 1}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.validated = [], []

    def training_step(self, batch):
        self.seen.append(batch.x.tolist())
        return self.weight * 1

    def validation_step(self, batch):
        self.validated.append(batch.x.tolist())

    def predict_step(self, batch):
        return batch.x.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(saves=None, **settings):
    callbacks = [ModelCheckpoint(".", "{step}", save_top_k=-1, **saves)] if saves else []
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, enable_checkpointing=bool(saves), **quiet | settings
    )


def fit(loader, val=None, step=None, module=Recorder, **settings):
    model = module()
    trainer(**settings).fit(model, loader, val, ckpt_path=step and f"step={step}.ckpt")
    return model


@pytest.mark.parametrize(
    "settings",
    [{}, {"accumulate_grad_batches": 2}, {"limit_train_batches": 3}, {"val_check_interval": 2}],
    ids=str,
)
def test_a_resume_from_any_step_goes_on_at_the_next_batch(data, settings):
    def run(**more):
        return fit(Loader(data, **SIZE), Loader(data, **PASS), max_steps=7, **settings, **more).seen

    each = settings.get("accumulate_grad_batches", 1)
    expected = unbroken(data, 7 * each, **SIZE)
    assert run(saves={"every_n_train_steps": 1}) == expected
    for step in range(1, 7):
        assert run(step=step) == expected[step * each :]


@pytest.mark.parametrize("saves", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}], ids=str)
@pytest.mark.parametrize("is_limited", [False, True])
@pytest.mark.parametrize("validates", [False, True])
def test_a_resume_at_the_end_of_a_pass_loses_no_epoch(data, saves, is_limited, validates):
    one = unbroken(data, 99, **PASS)
    epochs = {"max_epochs": 3, "limit_train_batches": len(one) if is_limited else None}
    epochs["val"] = Loader(data, **PASS) if validates else None
    assert fit(Loader(data, **PASS), saves=saves, **epochs).seen == one * 3
    for step in range(1, len(one) + 2) if "every_n_train_steps" in saves else [len(one)]:
        assert fit(Loader(data, **PASS), step=step, **epochs).seen == (one * 3)[step:], step


def test_a_checkpoint_made_after_validation_resumes_too(data):
    settings = {"val": Loader(data, **PASS), "max_steps": 6, "val_check_interval": 2}
    fit(Loader(data, **SIZE), saves={"every_n_epochs": 1}, **settings)
    assert fit(Loader(data, **SIZE), step=2, **settings).seen == unbroken(data, 6, **SIZE)[2:]


def test_the_batch_fetched_ahead_is_not_lost_to_whoever_reads_next(data):
    loader = Loader(data, **SIZE)
    seen = fit(loader, max_steps=2).seen + fit(loader, max_steps=2).seen + rows([next(loader)])
    seen += fit(loader, max_steps=1).seen
    loader.skip(1)
    expected = unbroken(data, 8, **SIZE)
    assert seen + rows([next(loader)]) == expected[:6] + expected[7:]


def test_a_step_that_takes_the_iterator_resumes_too(data):
    class Pulling(Recorder):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    fit(Loader(data, **SIZE), module=Pulling, max_steps=2, saves={"every_n_train_steps": 2})
    seen = fit(Loader(data, **SIZE), module=Pulling, max_steps=4, step=2).seen
    assert seen == unbroken(data, 4, **SIZE)[2:]


def test_every_validation_and_prediction_is_a_whole_pass(data):
    one, val = unbroken(data, 99, **PASS), Loader(data, **PASS)
    model = fit(Loader(data, **SIZE), val, max_steps=4, val_check_interval=2)
    assert len(one) > 3 and model.validated == one[:2] + one * 2  # after the sanity check
    assert trainer().predict(model, val) == one


def test_a_resume_that_lightning_would_start_over_is_refused(data):
    class Scheduled(Recorder):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 4
            return super().configure_optimizers()

    settings = {"module": Scheduled, "max_steps": 4, "max_epochs": 1}
    model = fit(Loader(data, **SIZE), saves={"every_n_train_steps": 2}, **settings)
    assert model.seen == unbroken(data, 4, **SIZE)
    with pytest.raises(ShardmillError, match=r"trainer\.max_steps"):
        fit(Loader(data, **SIZE), step=2, **settings)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_dataloader_around_it_is_refused(data, kind):
    with pytest.raises(ShardmillError, match="give it the Loader itself"):
        fit(kind(Loader(data, **SIZE), batch_size=None), max_steps=1)


def test_a_wrapper_is_refused_and_a_rank_that_was_given_is_kept(data, capsys):
    class Wrapper:
        def __iter__(self):
            yield from Loader(data, **SIZE)

    with pytest.raises(ShardmillError, match="through a wrapper"):
        fit(Wrapper(), max_steps=1)
    ranks = {"rank": 1, "world_size": 2} | SIZE
    assert fit(Loader(data, **ranks), max_steps=2).seen == unbroken(data, 2, **ranks)
    assert "Lightning runs this as rank 0 of 1" in capsys.readouterr().err


def test_a_loader_that_is_made_anew_for_each_epoch_must_not_repeat_batches(data):
    def seen(make):
        class Reloading(Recorder):
            def train_dataloader(self):
                return make(self.current_epoch)

        epochs = {"max_steps": 4, "limit_train_batches": 2, "reload_dataloaders_every_n_epochs": 1}
        return fit(None, module=Reloading, **epochs).seen

    kept = Loader(data, **SIZE)
    assert seen(lambda _: kept) == unbroken(data, 4, **SIZE)
    reseeded = seen(lambda epoch: Loader(data, seed=epoch, **SIZE))
    assert reseeded[2:] == unbroken(data, 2, seed=1, **SIZE)
    with pytest.raises(ShardmillError, match="keep one Loader"):
        seen(lambda _: Loader(data, **SIZE))
