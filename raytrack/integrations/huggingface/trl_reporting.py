"""The callback of ``trl.fit`` for a trainer that scores rollouts. It adds pass@k to what ``Reporting`` reports."""

import math
import os
import time
from collections.abc import Sized
from contextlib import ExitStack
from typing import Any

from raytrack import session
from raytrack._log import logger
from raytrack.integrations.common.surroundings import active_wandb_run, from_rank_zero, is_command, option
from raytrack.integrations.common.validation_terms import Terms, announce_sampling, conflict, described
from raytrack.integrations.common.wrapping import override
from raytrack.integrations.huggingface import vllm_server
from raytrack.integrations.huggingface.pass_rule import PassRule
from raytrack.integrations.huggingface.reference_model import ReferenceModel
from raytrack.integrations.huggingface.reporting import Reporting
from raytrack.integrations.huggingface.rollout_groups import Share, gather_shares, group_evaluation, group_training
from raytrack.integrations.huggingface.rollouts import PROMPT, Batch, Numbered, Recorder
from raytrack.integrations.huggingface.sampling import Sampling
from raytrack.passk.passing import PartialRewards

_SCORES = ("val/", "train/pass", "train/accuracy")  # How the names begin that need a rule for a pass.


class TrlReporting(Reporting):
    has_rollouts = True
    validation_names = ("eval_", "eval/", "val/")
    certain_names = ("eval_loss", "eval/loss", "eval_reward", "eval/reward", "val/pass")

    def __init__(
        self, trainer: Any, save_every: float | str | None, rule: PassRule, keep_outcomes: bool, sampling: Sampling
    ) -> None:
        super().__init__(trainer, save_every)
        self._rule = rule
        self._sampling = sampling
        self._keep_outcomes = keep_outcomes and self.steps.tracked
        self._reference_model = ReferenceModel(trainer)
        self._datasets: list[Numbered] = []  # Of validations.
        self._validation_ks = rule.ks
        self._usual_rollouts = trainer.num_generations_eval  # Of each prompt.
        self._wanted_rollouts = self._usual_rollouts  # In the present evaluation.
        self._step_began = 0.0
        self._scores_passes = True
        if getattr(trainer.args, "use_vllm", False):
            self.once.warn(
                "vllm",
                "A resumed trial will differ from one that ran through, as use_vllm samples with a random state that "
                "TRL does not save.",
            )

    def prepare(self, undo: ExitStack) -> None:
        trainer = self.trainer
        self._claim_vllm_server(undo)
        if trainer.args.log_completions:
            os.makedirs(os.path.join(trainer.args.output_dir, "completions"), exist_ok=True)
        self._recorder = Recorder(trainer, undo)
        if trainer.eval_dataset is not None:
            self._number_prompts(undo)

    def _claim_vllm_server(self, undo: ExitStack) -> None:
        server = vllm_server.server_of(self.trainer.args)
        if not server:
            return
        is_claimed = True
        if self.trainer.args.process_index == 0:
            is_claimed = vllm_server.claim(server, undo)
        if not from_rank_zero(is_claimed):
            vllm_server.refuse(server)

    def _number_prompts(self, undo: ExitStack) -> None:
        """Have each row of the evaluation's data say which prompt it is."""
        trainer = self.trainer
        data = trainer.eval_dataset
        if trainer.args.remove_unused_columns:
            trainer._set_signature_columns_if_needed()
            override(undo, trainer, "_signature_columns", [*trainer._signature_columns, PROMPT])
        undo.callback(setattr, trainer, "num_generations_eval", trainer.num_generations_eval)
        if isinstance(data, dict):
            override(undo, trainer, "eval_dataset", {name: Numbered(dataset, name) for name, dataset in data.items()})
            self._datasets = list(trainer.eval_dataset.values())
        else:
            override(undo, trainer, "eval_dataset", Numbered(data, None))
            self._datasets = [trainer.eval_dataset]

    def resumes_exactly_from(self, step: int) -> bool:
        """Whether this step has used up a batch of generations."""
        args = self.trainer.args
        batches_done = step * args.gradient_accumulation_steps
        batches_per_generation = args.steps_per_generation * args.num_iterations
        return bool(batches_done % batches_per_generation == 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        super().on_train_begin(args, state, control, **objects)
        if not self._rule.weights:
            names = self.trainer.reward_func_names
            self._give_up_on_passes(
                f"the trainer has the rewards {', '.join(names)}. Say which one decides a pass, as in "
                f"{option('reward', names[0])}, or give the least weighted sum that passes, as in "
                f"{option('threshold', 1.5)}."
            )
        if self._datasets:
            self._agree_on_validation()
        if args.eval_on_start:
            self.before_evaluation(state.global_step)  # Again, with the sweep's k.
        self._reference_model.load(self.start.folder)
        loader = objects["train_dataloader"]
        if isinstance(self.trainer.train_dataset, Sized):
            self._warn_of_uneven_epochs(loader)
            self._shuffle_past_epochs(loader, state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        super().on_step_begin(args, state, control, **objects)
        self._step_began = time.perf_counter()

    def add_to_checkpoint(self, folder: str) -> None:
        self._reference_model.save(folder)

    def _warn_of_uneven_epochs(self, loader: Any) -> None:
        if len(loader) % self.trainer.args.gradient_accumulation_steps and not self.resumes_exactly_from(1):
            self.once.warn(
                "uneven",
                "gradient_accumulation_steps does not divide an epoch's batches, so TRL loses its place among the "
                "generations. After the first epoch, a resumed trial can differ from one that ran through.",
            )

    def _shuffle_past_epochs(self, loader: Any, step: int) -> None:
        """Wind on the generator with which TRL's sampler shuffles each epoch. An older checkpoint lacks its state."""
        if not step or self.place.is_exact:
            return
        sampler = _shuffling_sampler(loader)
        if not sampler:
            return
        steps_per_epoch = math.ceil(len(loader) / self.trainer.args.gradient_accumulation_steps)
        for _ in range(step // steps_per_epoch):
            next(iter(sampler))

    def _agree_on_validation(self) -> None:
        """Take the sampling, the k and the rewards' weights of the sweep's first trial."""
        rule = self._rule
        sampling = self._sampling
        ranking = self.steps.ranking
        prompts = sum(map(len, self._datasets))
        proposed = Terms(sampling.settings(), max(rule.ks), prompts, rule.threshold, rule.weights)
        agreed = self.steps.agree(proposed)
        sampling.adopt(agreed.sampling)
        if sampling.differs_from(agreed.sampling):
            self.steps.refuse(
                f"trials validate with different sampling: this one with {sampling.described()}, and the sweep's "
                f"first with {described(agreed.sampling)}. Give all the same validation_sampling, or none."
            )
        problem = conflict(proposed, agreed)
        if problem and ranking.may_go_by_rollouts():
            self.steps.refuse(problem)
        if self.steps.leads:
            announce_sampling(proposed.sampling, agreed.sampling)
        if not rule.has_k:
            self._validation_ks = [agreed.k]
        rule.adopt_weights(agreed.weights)

    def before_evaluation(self, step: int) -> None:
        """Set how many rollouts each prompt gets.

        TRL needs whole groups in each batch. So more rollouts are further passes, and fewer are smaller groups.
        """
        args = self.trainer.args
        k = max(self._validation_ks)
        unplanned = max(self._usual_rollouts, k)
        wanted = session.validation_rollouts(step, unplanned, k=k, every=1)
        if args.dataloader_persistent_workers and wanted != unplanned:
            self.once.warn("fixed", "With dataloader_persistent_workers, the plan cannot vary the number of rollouts.")
            wanted = unplanned
        batch_size = args.per_device_eval_batch_size * args.world_size
        sizes = range(min(wanted, self._usual_rollouts), batch_size + 1)
        group_size = next(size for size in sizes if batch_size % size == 0)
        passes = math.ceil(wanted / group_size)
        self.trainer.num_generations_eval = group_size
        self._wanted_rollouts = group_size * passes
        for dataset in self._datasets:
            dataset.repeats = passes

    def score_rollouts(self) -> None:
        batches = self._recorder.take()
        if not batches:
            return
        self._time_training(batches)
        if not self._scores_passes:
            return
        shares = gather_shares(batches, self._rule, with_texts=self._keep_outcomes)
        try:
            training = self._score_training(shares)
            evaluation = self._score_evaluation(shares)
        except PartialRewards as error:
            self._give_up_on_passes(f"{error}. Give the least reward that passes, as in {option('threshold', 0.8)}.")
            return
        if training:
            self.steps.metrics["train"] = training
        if evaluation:
            self.steps.metrics["val"] = evaluation | {"sampling": self._sampling.described()}

    def _time_training(self, batches: list[Batch]) -> None:
        training = [batch for batch in batches if batch.training]
        if training:
            self.steps.timer.record("train_step/generate", max(0.0, training[0].began - self._step_began))
            self.steps.timer.record("train_step/reward", sum(batch.ended - batch.began for batch in training))

    def _score_training(self, shares: list[Share]) -> dict[str, Any] | None:
        size = self.trainer.num_generations
        return self._rule.score(group_training(shares, size), [min(k, size) for k in self._rule.ks])

    def _score_evaluation(self, shares: list[Share]) -> dict[str, Any] | None:
        evaluation = group_evaluation(shares, self._wanted_rollouts)
        datasets = None
        if isinstance(self.trainer.eval_dataset, dict):
            datasets = evaluation.datasets
        ids = None
        if self._keep_outcomes:
            ids = evaluation.ids
        return self._rule.score(evaluation.rewards, self._validation_ks, datasets, ids, evaluation.texts)

    def _give_up_on_passes(self, problem: str) -> None:
        """Go on without pass@k, or refuse if it is needed."""
        if self.steps.leads:
            if self._needs_passes():
                self.steps.refuse(problem)
            else:
                logger.info(f"There is no pass@k, as {problem}")
        self._scores_passes = False

    def _needs_passes(self) -> bool:
        """Whether the user has asked for pass@k, or the sweep ranks by it. With no metric named, it does."""
        ranking = self.steps.ranking
        if self._rule.is_asked_for or ranking.goes_by(("val/pass", "train/pass")):
            return True
        if not ranking.metrics:
            return self.trainer.eval_dataset is not None
        if is_command() and active_wandb_run() is not None:
            return False  # Any other name may be the program's own.
        return ranking.goes_by(_SCORES) is not None


def _shuffling_sampler(loader: Any) -> Any:
    """Return the loader's sampler, if it shuffles with a generator. Accelerate wraps it in up to two batch samplers."""
    while getattr(loader, "batch_sampler", None):
        loader = loader.batch_sampler
    sampler = getattr(loader, "sampler", None)
    if getattr(sampler, "shuffle", False) and hasattr(sampler, "generator"):
        return sampler
    return None
