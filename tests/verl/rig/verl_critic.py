"""Lets verl load a critic on a CPU. It asks for FlashAttention whatever its config says."""

import transformers
import verl.utils.model


def load_valuehead_model(local_path, torch_dtype, model_config, trust_remote_code):
    options = {"dtype": torch_dtype, "config": model_config, "attn_implementation": "eager"}
    return transformers.AutoModelForTokenClassification.from_pretrained(local_path, **options)


verl.utils.model.load_valuehead_model = load_valuehead_model
