"""Store folders as a sweep's checkpoints, without Ray, and export them."""

import time
from pathlib import Path

import torch
from click.testing import CliRunner

from raytrack.cli import main
from raytrack.store.folder import Folder
from tests.integrations import tiny
from tests.store.sweeps import Loop, by, describe, local

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
TOKENS = torch.tensor([[4, 2, 7, 3, 1]])


def trial(experiment="runs", name="t_1", config=None, keep=2):
    if not isinstance(experiment, Folder):
        experiment = local(Path(experiment).resolve())
    return Loop(experiment / name, by("score", per_trial=keep), config=config).start()


def commit(loop, folder, score=1.0):
    """Report a score, with a local folder's files as its checkpoint."""
    loop.report({"score": score}, save=False)
    checkpoint = loop.folder / loop.state.next_name
    for path in Path(folder).rglob("*"):
        if path.is_file():
            name = path.relative_to(folder).as_posix()
            (checkpoint / name).parent.create()
            checkpoint.write(name, path.read_bytes())
    loop.engine.save_began(loop.key, checkpoint.name, time.time())
    loop.engine.save_uploaded(loop.key, checkpoint.name, None)
    loop.flush()
    return loop


def sweep_of(folder, experiment="runs", config=None):
    """Make a finished sweep whose one checkpoint is this folder."""
    loop = commit(trial(experiment, config=config), folder)
    loop.finish()
    describe(loop.folder.parent, by("score"))
    return loop


def files(folder, **texts):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        Path(folder, name).write_text(text)
    return folder


def export(*options, experiment="runs", folder="out", code=0):
    result = CliRunner().invoke(main, ["export", str(experiment), str(folder), *options], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def refusal(*options, **where):
    output = export(*options, code=1, **where)
    assert not Path("out").exists() and not list(Path().glob(".raytrack*"))
    return output


def names(folder="out"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def llama(folder=None, seed=0, kind="Llama", dtype=torch.float32, **options):
    """Make a tiny model, and save it with a tokenizer if it is given a folder."""
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": len(tiny.WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    settings = {"num_key_value_heads": 2, "initializer_range": 0.2, **sizes, **ids, **options}
    config = getattr(transformers, f"{kind}Config")(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if folder is not None:
        model.save_pretrained(folder)
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(folder)
    return model


def loaded(folder="out", kind="AutoModelForCausalLM", **options):
    import transformers

    model, loading = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model


def trained(model, steps=2, **options):
    """Train a model as a trial, and return the folder of its last checkpoint."""
    import transformers

    import raytrack.integrations.transformers as integration

    rows = [dict.fromkeys(["input_ids", "labels"], (4 + number % 8, 2 + number % 2, 1)) for number in range(8)]
    arguments = transformers.TrainingArguments("output", max_steps=steps, learning_rate=0.05, **tiny.QUIET)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, **options)
    return last_checkpoint(integration.fit, trainer)


def last_checkpoint(fit, *arguments, **options):
    one_trial = tiny.OneTrial(Path("trial").resolve())
    with one_trial.attempt_from():
        fit(*arguments, **options)
    return Path(one_trial.saves[max(one_trial.saves)])


def assert_same_outputs(first, second, tolerance=1e-5):
    with torch.no_grad():
        logits = [model.eval()(input_ids=TOKENS).logits for model in (first, second)]
    torch.testing.assert_close(*logits, rtol=0, atol=tolerance)


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)
