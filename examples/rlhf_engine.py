"""A sweep of an engine that is made of actors, as RLHF trainers are.

The trial only starts the engine's actor, and gives it a handle to report with. The engine saves a step before it
validates it. Each model is an actor with its own Timer, which the engine reports under ``<model>/<phase>``. The models
are small linear maps; the policy learns by REINFORCE to follow the reward while it stays near the reference.

    python examples/rlhf_engine.py
"""

import os
import tempfile

import numpy as np
import ray
from ray import tune

import raytrack
from raytrack import session

SIZE = 8


class Component:
    """Whatever the engine collects from: a timer, and the metrics noted since the last collection."""

    def __init__(self):
        self.timer = raytrack.Timer()
        self.metrics = {}
        self.rng = np.random.default_rng(0)

    def collect(self):
        metrics, self.metrics = self.metrics, {}
        return self.timer.collect(), metrics


@ray.remote(num_cpus=0)
class Policy(Component):
    weights = np.zeros((SIZE, SIZE))

    def generate(self, prompts):
        with self.timer("rollout"):
            self.timer.count("samples", len(prompts))
            return prompts @ self.weights + self.rng.normal(0, 0.3, prompts.shape)

    def update(self, prompts, answers, rewards, penalties, rate):
        with self.timer("update"):
            advantages = rewards - 0.05 * penalties
            advantages = (advantages - advantages.mean()) / advantages.std()
            gradient = prompts.T @ (advantages[:, None] * (answers - prompts @ self.weights)) / len(prompts)
            self.weights = self.weights + rate * gradient
            self.metrics["gradient_norm"] = np.linalg.norm(gradient)

    def state(self):
        return self.weights

    def load(self, weights):
        self.weights = weights


@ray.remote(num_cpus=0)
class Reference(Component):
    weights = np.zeros((SIZE, SIZE))

    def penalty(self, prompts, answers):
        with self.timer("forward"):
            return np.square(answers - prompts @ self.weights).sum(axis=1)

    def load(self, weights):
        with self.timer("load"):
            self.weights = weights

    def state(self):
        return self.weights


@ray.remote(num_cpus=0)
class Reward(Component):
    def score(self, prompts, answers):
        with self.timer("forward"):
            rewards = -np.square(answers - prompts[:, ::-1]).sum(axis=1)
            self.metrics["mean"] = rewards.mean()
            return rewards


class DataLoader(Component):
    def batch(self):
        with self.timer("load"):
            self.metrics["prompts"] = 512
            return self.rng.normal(size=(512, SIZE))


class Evaluator(Component):
    def run(self, policy):
        prompts = np.random.default_rng(1).normal(size=(64, SIZE)).repeat(4, axis=0)
        with self.timer.wait("answers"):
            answers = ray.get(policy.generate.remote(prompts))
        with self.timer("score"):
            passed = np.square(answers - prompts[:, ::-1]).sum(axis=1) < 1.5
            self.metrics = raytrack.score_rollouts(passed, rollouts_per_prompt=4)


@ray.remote(num_cpus=0)
class Engine:
    def __init__(self, handle, rate, episodes):
        self.handle, self.rate, self.episodes = handle, rate, episodes
        self.every = {"sync_parameters": 2, "save": raytrack.evaluation_period(episodes, 4)}
        self.timer = raytrack.Timer(total_steps=episodes, every=self.every)
        self.policy, self.reference, self.reward = Policy.remote(), Reference.remote(), Reward.remote()
        self.data, self.evaluator = DataLoader(), Evaluator()

    def run(self):
        if not (done := self.resume()):
            self.evaluate(0)
        for episode in range(done + 1, self.episodes + 1):
            self.train()
            if episode % self.every["sync_parameters"] == 0:
                with self.timer("sync_parameters"):
                    ray.get(self.reference.load.remote(self.policy.state.remote()))
            if episode % self.every["save"]:
                self.handle.report(self.collect(), timer=self.timer, step=episode)
                continue
            folder = self.save(episode)
            self.handle.report(self.collect(), folder, self.timer, move=True, step=episode, scored_later=True)
            self.evaluate(episode)

    def train(self):
        with self.timer("train"):
            prompts = self.data.batch()
            answers = self.policy.generate.remote(prompts)
            rewards = self.reward.score.remote(prompts, answers)
            penalties = self.reference.penalty.remote(prompts, answers)
            ray.get(self.policy.update.remote(prompts, answers, rewards, penalties, self.rate))

    def save(self, episode):
        with self.timer("save"):
            folder = tempfile.mkdtemp()
            policy, reference = ray.get([self.policy.state.remote(), self.reference.state.remote()])
            np.savez(f"{folder}/models.npz", policy=policy, reference=reference, episode=episode)
            return folder

    def resume(self):
        """The episodes done. The last of them is validated again, as a crash may have come before its score."""
        if not (checkpoint := self.handle.get_checkpoint()):
            return 0
        with checkpoint.as_directory() as folder:
            saved = dict(np.load(f"{folder}/models.npz"))
        ray.get([self.policy.load.remote(saved["policy"]), self.reference.load.remote(saved["reference"])])
        self.evaluate(int(saved["episode"]))
        return int(saved["episode"])

    def evaluate(self, episode):
        """The report joins the checkpoint of the same step."""
        self.evaluator.run(self.policy)
        timings, scores = self.evaluator.collect()
        self.handle.report({"val": scores, **timings.under("evaluator").summary()}, step=episode)

    def collect(self):
        actors = {"policy": self.policy, "reference": self.reference, "reward": self.reward}
        collected = dict(zip(actors, ray.get([actor.collect.remote() for actor in actors.values()]), strict=True))
        collected["data"] = self.data.collect()
        for name, (timings, _) in collected.items():
            self.timer.add(timings.under(name))
        return {name: metrics for name, (_, metrics) in collected.items() if metrics}


def trial(config):
    engine = Engine.remote(session.handle(), config["rate"], episodes=12)
    ray.get(engine.run.remote())


def sweep(storage_path, rates):
    keep = tune.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="val/pass_k")
    run = tune.RunConfig("rlhf_engine", storage_path, checkpoint_config=keep, verbose=0)
    return raytrack.fit_or_resume(tune.Tuner(trial, param_space={"rate": tune.grid_search(rates)}, run_config=run))


if __name__ == "__main__":
    best = raytrack.load(sweep(os.path.abspath("results"), [0.1, 1.0])).best("val/pass_k")
    print(f"pass@4 {best.score('val/pass_k'):.2f} at episode {best.global_step}, with {best.config}")
    print("`raytrack timing results/rlhf_engine` shows each model's phases.")
