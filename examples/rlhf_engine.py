"""Timing for an engine that drives several models, as in RLHF.

Each model is a Ray actor with its own Timer. After an episode the engine collects and clears them, and reports
all under ``<model>/<phase>`` beside its own phases. The models here are small linear maps; the policy learns
by REINFORCE to follow the reward model while it stays near the reference.

    python examples/rlhf_engine.py
"""

import tempfile

import numpy as np
import ray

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


@ray.remote
class Policy(Component):
    weights = np.zeros((SIZE, SIZE))

    def generate(self, prompts):
        with self.timer("rollout"):
            self.timer.count("samples", len(prompts))
            return prompts @ self.weights + self.rng.normal(0, 0.3, prompts.shape)

    def update(self, prompts, answers, rewards, penalties):
        with self.timer("update"):
            advantages = rewards - 0.05 * penalties
            advantages = (advantages - advantages.mean()) / advantages.std()
            gradient = prompts.T @ (advantages[:, None] * (answers - prompts @ self.weights)) / len(prompts)
            self.weights = self.weights + gradient
            self.metrics["gradient_norm"] = np.linalg.norm(gradient)

    def state(self):
        return self.weights


@ray.remote
class Reference(Component):
    weights = np.zeros((SIZE, SIZE))

    def penalty(self, prompts, answers):
        with self.timer("forward"):
            return np.square(answers - prompts @ self.weights).sum(axis=1)

    def load(self, weights):
        with self.timer("load"):
            self.weights = weights


@ray.remote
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


class Engine:
    def __init__(self, episodes):
        self.episodes = episodes
        self.every = {"sync_parameters": 2, "save_checkpoint": 4, "evaluate": raytrack.evaluation_period(episodes, 4)}
        self.timer = raytrack.Timer(total_steps=episodes, every=self.every)
        self.policy, self.reference, self.reward = Policy.remote(), Reference.remote(), Reward.remote()
        self.data, self.evaluator = DataLoader(), Evaluator()

    def run(self):
        """Yields each report, beginning with that of the evaluation before training."""
        self.evaluate()
        yield self.report(0, None)
        for episode in range(1, self.episodes + 1):
            due = {name for name, period in self.every.items() if episode % period == 0}
            with tempfile.TemporaryDirectory() as folder:
                with self.timer("episode"):
                    self.train()
                    if "sync_parameters" in due:
                        with self.timer("sync_parameters"):
                            ray.get(self.reference.load.remote(self.policy.state.remote()))
                    if "save_checkpoint" in due:
                        with self.timer("save_checkpoint"):
                            np.save(f"{folder}/policy.npy", ray.get(self.policy.state.remote()))
                    if "evaluate" in due:
                        self.evaluate()
                yield self.report(episode, folder if "save_checkpoint" in due else None)

    def train(self):
        with self.timer("train"):
            prompts = self.data.batch()
            answers = self.policy.generate.remote(prompts)
            rewards = self.reward.score.remote(prompts, answers)
            penalties = self.reference.penalty.remote(prompts, answers)
            ray.get(self.policy.update.remote(prompts, answers, rewards, penalties))

    def evaluate(self):
        with self.timer("evaluate"):
            self.evaluator.run(self.policy)

    def report(self, episode, checkpoint):
        actors = {"policy": self.policy, "reference": self.reference, "reward": self.reward}
        collected = dict(zip(actors, ray.get([actor.collect.remote() for actor in actors.values()]), strict=True))
        collected |= {"data": self.data.collect(), "evaluator": self.evaluator.collect()}
        metrics = {}
        for name, (timings, own) in collected.items():
            self.timer.add(timings.under(name))
            if own:
                metrics[name] = own
        sent = session.report(metrics, checkpoint, self.timer, step=episode)
        phases = (
            f"{name[7:-5]} {1000 * sent[name]:.1f}"
            for name in sent
            if name.startswith("timing/") and name.endswith("/mean")
        )
        print(f"{f'episode {episode}' if episode else 'before training'} (ms): {', '.join(phases)}")
        return sent


if __name__ == "__main__":
    *_, last = Engine(episodes=12).run()
    print(f"pass@4 at the end: {last['evaluator']['pass_k']:.2f}")
