"""Splits a tiny Llama between the ranks. It must give the whole model's logits."""

import os

import experiment
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.distributed import DistributedConfig

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
whole = AutoModelForCausalLM.from_config(config)
path = f"{os.environ['EVIDENCE']}/model{os.environ['RANK']}"
whole.save_pretrained(path)
tokens = torch.randint(64, (2, 9))

split = AutoModelForCausalLM.from_pretrained(path, distributed_config=DistributedConfig(tp_size=2))
profile = experiment.start_recording()
output = split(tokens, labels=tokens)
output.loss.backward()
torch.testing.assert_close(output.logits, whole(tokens).logits)
gradients = [each.grad for each in split.parameters()]
shards = [each.to_local() if isinstance(each, DTensor) else each for each in gradients]
experiment.save_evidence(profile, [output.logits.detach(), *shards])
torch.distributed.destroy_process_group()
