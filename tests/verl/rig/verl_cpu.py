"""Lets verl's real trainer, FSDP engine and checkpoints run on a CPU. Only vLLM is replaced, by a plain sampler."""

import contextlib
import importlib
import os
import socket
import sys
import types

import ray
import torch

sys.modules["trl"] = None  # If trl is installed, verl imports a class that trl 1.20 no longer has.

from verl.plugin.platform import platform_manager  # noqa: E402
from verl.plugin.platform.platform_cuda import PlatformCUDA  # noqa: E402


def nothing(*arguments, **options):
    return 0


class Device:
    """``torch.cpu``, with the calls that verl expects of ``torch.cuda``."""

    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)
    manual_seed = staticmethod(torch.manual_seed)

    def __getattr__(self, name):
        return getattr(torch.cpu, name, nothing)

    def is_available(self):
        return False

    def get_device_name(self, *arguments):
        return "CPU"

    def mem_get_info(self, *arguments):
        return 1, 1


@platform_manager.PlatformRegistry.register(platform="cpu")
class CPU(PlatformCUDA):
    device_name = vendor_name = "cpu"
    device_module = property(lambda self: Device())
    set_device = synchronize = empty_cache = set_allocator_settings = manual_seed_all = nothing

    def is_available(self):
        return True

    def is_platform_available(self, use_smi_check=False):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


platform_manager._current_platform = CPU()
_init = torch.distributed.init_process_group  # verl asks for "cpu:gloo,cpu:gloo".
torch.distributed.init_process_group = lambda backend=None, **options: _init("gloo", **options)

from verl.workers.rollout import base, replica  # noqa: E402


def weight_transfer():
    """verl's module that sends weights to vLLM, without its package's own code, which needs vLLM."""
    name = "verl.workers.rollout.vllm_rollout"
    package = sys.modules.setdefault(name, types.ModuleType(name))
    package.__path__ = [os.path.join(os.path.dirname(base.__file__), "vllm_rollout")]
    return importlib.import_module(f"{name}.bucketed_weight_transfer")


class Server:
    """Its actor and its socket are named as vLLM's are, so two trials that would collide there collide here."""

    sleep = wake_up = clear_kv_cache = abort_all_requests = resume_generation = nothing

    def __init__(self, path, length, rank):
        import transformers

        self.socket = socket.socket(socket.AF_UNIX)
        handle = f"ipc:///tmp/rl-colocate-zmq-{ray.get_runtime_context().get_job_id()}-replica-{rank}-rank-0.sock"
        self.socket.bind("\0" + weight_transfer().BucketedWeightReceiver(handle, "cpu").zmq_handle)
        self.model, self.length, self.step = transformers.AutoModelForCausalLM.from_pretrained(path).eval(), length, 0

    def load(self, weights, step):
        self.model.load_state_dict(weights)
        self.step = step

    @torch.no_grad()
    def generate(self, prompt_ids, sampling_params, **_):
        ids, chosen, temperature = list(prompt_ids), [], sampling_params.get("temperature", 1)
        for _ in range(self.length):
            odds = self.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
            ids.append(int(torch.multinomial((odds / temperature).softmax(-1), 1) if temperature else odds.argmax()))
            chosen.append(float(odds[ids[-1]]))
            if ids[-1] == self.model.config.eos_token_id:
                break
        fields = {"global_steps": self.step}
        return replica.TokenOutput(
            token_ids=ids[len(prompt_ids) :], log_probs=chosen, stop_reason="completed", extra_fields=fields
        )


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        server = ray.remote(num_cpus=0)(Server).options(name=f"server_{self.replica_rank}_0")
        self._server_handle = server.remote(self.model_config.path, self.config.response_length, self.replica_rank)
        self.servers, self._server_address = [self._server_handle], f"127.0.0.1:{self.replica_rank}"


class Adapter(base.BaseRollout):
    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, global_steps=None, **_):
        weights = {name: one.detach().float().clone() for name, one in weights}
        await ray.get_actor(f"server_{torch.distributed.get_rank()}_0").load.remote(weights, global_steps)


replica.RolloutReplicaRegistry.register("plain", lambda: Replica)
base._ROLLOUT_REGISTRY["plain", "async"] = "verl_cpu.Adapter"


def score(data_source, solution_str, ground_truth, extra_info=None, **_):
    return float(ground_truth in solution_str.split())
