"""sentence-transformers, whose Trainer saves each module of its pipeline on rank 0 alone."""

from tests.frameworks import framework_jobs as jobs  # isort: skip

import datasets
import pytest
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses, modules

from dsbackend import checkpoint

jobs.preload(__name__)


def train(start, config):
    args = SentenceTransformerTrainingArguments("out", deepspeed=config, **jobs.TRAINING)
    model = SentenceTransformer(start, device="cpu")
    rows = datasets.Dataset.from_list([{"anchor": jobs.text(i), "positive": jobs.text(i + 40)} for i in range(32)])
    trainer = SentenceTransformerTrainer(model, args, rows, loss=losses.MultipleNegativesRankingLoss(model))
    trainer.train()
    trainer.save_model()


def embeddings(folder):
    return SentenceTransformer(str(folder), device="cpu").encode([jobs.text(0), jobs.text(1)], convert_to_tensor=True)


@pytest.mark.parametrize("stage", [2, 3])
def test_it_saves_the_trained_model(tmp_path, stage):
    start = str(tmp_path / "start")
    encoder = modules.Transformer(jobs.save_model(tmp_path / "encoder", auto_class="AutoModel"))
    SentenceTransformer(modules=[encoder, modules.Pooling(32), modules.Dense(32, 8)], device="cpu").save(start)
    expected = embeddings(jobs.run_job(tmp_path / "ddp", train, start, None) / "out")
    assert (expected - embeddings(start)).abs().max() > 0.01

    out = jobs.run_job(tmp_path / "ours", train, start, jobs.write_config(tmp_path, stage)) / "out"
    assert (out / "checkpoint-4/latest").exists()  # Or the job has not used the engine.
    checkpoint.merge(out / "checkpoint-4", tmp_path / "merged")
    for folder in (out, out / "checkpoint-4", tmp_path / "merged"):
        torch.testing.assert_close(embeddings(folder), expected, rtol=1e-3, atol=1e-4)
