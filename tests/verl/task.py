"""A tiny chat model, its data, and verl's overrides for GRPO on them. It is to say whether a digit is odd."""

import pyarrow as pa
import pyarrow.parquet as pq

WORDS = ["<pad>", "<eos>", "<unk>", "user", "assistant", "system", "say", "yes", "no", *map(str, range(10))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_OF_THE_ACTOR = """model.path=model model.use_remove_padding=False model.enable_gradient_checkpointing=False
    actor.strategy=fsdp2 actor.ppo_mini_batch_size=2 actor.ppo_micro_batch_size_per_gpu=8 actor.use_torch_compile=False
    actor.fsdp_config.use_torch_compile=False rollout.name=plain rollout.n=4 rollout.tensor_model_parallel_size=1
    rollout.log_prob_micro_batch_size_per_gpu=8 rollout.agent.num_workers=1
    rollout.val_kwargs.n=4 rollout.val_kwargs.do_sample=True rollout.val_kwargs.temperature=1.0"""
_OTHERS = """+actor_rollout_ref.model.override_config.attn_implementation=eager algorithm.adv_estimator=grpo
    data.train_files=train.parquet data.val_files=test.parquet data.train_batch_size=2 data.max_prompt_length=16
    data.max_response_length=2 data.dataloader_num_workers=0 data.seed=0 reward.num_workers=1
    reward.custom_reward_function.path=pkg://verl_cpu reward.custom_reward_function.name=score
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1 trainer.device=cpu trainer.n_gpus_per_node=1
    trainer.logger=[console] trainer.total_training_steps=6 trainer.test_freq=2
    trainer.validation_data_dir=validations trainer.rollout_data_dir=rollouts"""
OVERRIDES = [f"actor_rollout_ref.{one}" for one in _OF_THE_ACTOR.split()] + _OTHERS.split()


def source_of(digit):
    return "digits/low" if digit < 4 else "high"


def write(folder):
    import tokenizers
    import torch
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    config = transformers.LlamaConfig(initializer_range=0.2, max_position_embeddings=128, **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    for split, digits, others in (("train", range(10), range(4)), ("test", range(2, 7), [9])):
        rows = [
            {
                "data_source": source_of(digit),
                "prompt": [{"role": "user", "content": f"say {digit} {other}"}],
                "extra_info": {"index": 10 * digit + other},
                "reward_model": {"style": "rule", "ground_truth": "yes" if digit % 2 else "no"},
            }
            for digit in digits
            for other in others
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")
