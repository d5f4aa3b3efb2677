"""GRPO on a real language model, with a verifiable reward: the product of two numbers.

    pip install ".[transformers]"
    python examples/llm_grpo.py --workers 4          # a GPU for each worker
    python examples/llm_grpo.py --small              # a few steps on the CPU

W&B logging follows WANDB_MODE; set it to offline if you have no account.
"""

import argparse
import random
import re
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from ray import tune
from ray.train import ScalingConfig
from ray.train.torch import get_device
from transformers import AutoModelForCausalLM, AutoTokenizer

import raytrack
from raytrack import reduce, session

FULL = {"steps": 200, "every": 20, "prompts": 16, "group": 8, "val_prompts": 256, "k": 4, "tokens": 32, "largest": 30}
SMALL = {"steps": 4, "every": 2, "prompts": 2, "group": 4, "val_prompts": 8, "k": 2, "tokens": 14, "largest": 9}


def problems(config, validation):
    """Pairs of factors. Those held out for validation are never trained on, in either order."""
    pairs = [(a, b) for a in range(2, config["largest"] + 1) for b in range(a, config["largest"] + 1)]
    random.Random(0).shuffle(pairs)
    return pairs[: config["val_prompts"]] if validation else pairs[config["val_prompts"] :]


def is_right(pair, answer):
    return re.findall(r"\d+", answer.replace(",", ""))[-1:] == [str(pair[0] * pair[1])]


@torch.no_grad()
def roll_out(model, tokenizer, pairs, each, tokens):
    """Token ids, their attention mask, the prompts' length, and rewards with a row for each prompt."""
    pairs = [pair for pair in pairs for _ in range(each)]
    chats = [[{"role": "user", "content": f"What is {a} times {b}?"}] for a, b in pairs]
    options = {"add_generation_prompt": True, "padding": True, "return_dict": True, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template(chats, **options).to(model.device)
    ids = model.generate(**batch, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, max_new_tokens=tokens)
    length = batch["input_ids"].shape[1]
    ended = (ids[:, length:] == tokenizer.eos_token_id).int()
    mask = torch.cat([batch["attention_mask"], (ended.cumsum(1) - ended == 0).int()], 1)
    answers = tokenizer.batch_decode(ids[:, length:], skip_special_tokens=True)
    rewards = torch.tensor(list(map(is_right, pairs, answers)), dtype=torch.float, device=model.device)
    return ids, mask, length, rewards.view(-1, each)


def grpo_loss(learner, ids, mask, length, rewards):
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = learner(ids, attention_mask=mask, position_ids=positions).logits[:, length - 1 : -1]
    log_probs = logits.float().log_softmax(-1).gather(-1, ids[:, length:, None]).squeeze(-1)
    return -(advantages * log_probs * mask[:, length:]).sum() / mask[:, length:].sum()


def train(config):
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), get_device()
    tokenizer = AutoTokenizer.from_pretrained(config["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32).to(device)
    optimizer, done = torch.optim.AdamW(model.parameters(), lr=config["lr"]), 0
    if checkpoint := session.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(f"{folder}/state.pt", map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    learner = torch.nn.parallel.DistributedDataParallel(model)
    timer = raytrack.Timer(config["steps"], every={"evaluate": config["every"], "save": config["every"]})

    for step in range(done + 1, config["steps"] + 1):
        torch.manual_seed(step * ranks + rank)
        pairs = random.Random(step * ranks + rank).sample(problems(config, False), config["prompts"])
        with timer("policy/rollout"):
            ids, mask, length, rewards = roll_out(model, tokenizer, pairs, config["group"], config["tokens"])
            timer.count("tokens", mask[:, length:].sum())
        with timer("policy/update"):
            optimizer.zero_grad()
            grpo_loss(learner, ids, mask, length, rewards).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        metrics = {"train": {"reward": reduce.mean(rewards.mean())}}
        if step % config["every"]:
            session.report(metrics, timer=timer, wait=False)
            continue

        with timer("evaluate"):
            share = problems(config, True)[rank::ranks]
            batches = [share[at : at + config["prompts"]] for at in range(0, len(share), config["prompts"])]
            passed = [roll_out(model, tokenizer, batch, 2 * config["k"], config["tokens"])[-1] for batch in batches]
            metrics["val"] = reduce.rollouts(torch.cat(passed), prompt_ids=share, k=config["k"])
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                with timer("save"):
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                    torch.save(state, f"{folder}/state.pt")
            session.report(metrics, checkpoint=folder if rank == 0 else None, timer=timer)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="one short trial on the CPU")
    parser.add_argument("--storage-path", default="~/ray_results")
    args = parser.parse_args()
    if not (args.small or torch.cuda.is_available()):
        parser.error("the full setting needs a GPU; try --small")
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    size, rates = (SMALL, [1e-5]) if args.small else (FULL, [1e-6, 3e-6, 1e-5, 3e-5])

    analysis = tune.run(
        raytrack.as_trainable(train, ScalingConfig(num_workers=args.workers, use_gpu=not args.small)),
        config={"model": model, "lr": tune.grid_search(rates), **size},
        metric="val/pass_k",
        mode="max",
        scheduler=raytrack.PassKHalvingScheduler(max_t=size["steps"], grace_period=size["every"]),
        checkpoint_config=tune.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="val/pass_k"),
        callbacks=[raytrack.TrackingCallback(), raytrack.WandbCallback(project="raytrack-llm-grpo")],
        storage_path=args.storage_path
        if "://" in args.storage_path
        else Path(args.storage_path).expanduser().resolve(),
        verbose=1,
    )
    best = raytrack.load(analysis).best("val/pass_k")
    print(f"Best pass@{size['k']}: {best.score('val/pass_k'):.3f} at step {best.step}, in {best.path}")


if __name__ == "__main__":
    main()
