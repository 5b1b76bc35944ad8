"""The operators of vLLM's CPU worker, in torch: enough for greedy sampling, with no draft tokens."""

from typing import NamedTuple

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker as Worker

__all__ = ["Worker"]

torch.ops._C.init_cpu_memory_env = lambda nodes: None


def replaces(function):
    setattr(_cpu_ops, function.__name__, function)


class Sequence(NamedTuple):
    row: int  # in this step's batch
    request: int  # in the tables of all requests
    tokens: slice  # in this step's inputs

    @property
    def length(self):
        return self.tokens.stop - self.tokens.start


def sequences(requests, starts):
    bounds = starts.tolist()
    return [Sequence(row, each, slice(*bounds[row : row + 2])) for row, each in enumerate(requests.tolist())]


@replaces
def gather_block_table_cpu(table, output, requests, *sizes):
    output[: len(requests)] = table[requests.long()]


@replaces
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, is_enabled, padding):
    slots[:] = padding
    if is_enabled:
        for each in sequences(requests, starts):
            own = positions[each.tokens]
            slots[each.tokens] = block_size * table[each.request][own // block_size] + own % block_size


@replaces
def prepare_prefill_inputs_cpu(inputs, upcoming, requests, starts, all_tokens, prompt_lengths, computed):
    for each in sequences(requests, starts):
        done = int(computed[each.request])
        if done < prompt_lengths[each.request]:
            inputs[each.tokens] = all_tokens[each.request].narrow(0, done, each.length)


@replaces
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths[:] = 0
    for each in sequences(requests, starts):
        done = int(computed[each.request])
        positions[each.tokens] = torch.arange(done, done + each.length)
        lengths[each.row] = done + each.length


@replaces
def combine_sampled_and_draft_tokens_cpu(inputs, requests, sampled, starts, lengths, prompt_lengths, *drafts):
    batch = sequences(requests, starts)
    for each in batch:
        if lengths[each.row] > prompt_lengths[each.request]:
            inputs[each.tokens] = sampled[each.request]
    return torch.tensor([each.tokens.stop - 1 for each in batch])


@replaces
def post_update_cpu(requests, computed, last, counts, sampled, is_sampled, rejected, starts, all_tokens, totals):
    for each in sequences(requests, starts):
        computed[each.request] += each.length
        if is_sampled[each.row]:
            token = sampled[each.row, 0]
            last[each.request] = token
            all_tokens[each.request, totals[each.request]] = token
            totals[each.request] += 1


@replaces
def gumbel_sample_cpu(logits, *settings):
    return torch.argmax(logits, dim=-1)


@replaces
def cpu_attn_get_scheduler_metadata(**settings):
    return None


@replaces
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *others, **settings):
    """A cache is [blocks, heads, tokens of a block, head width]."""
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.shape[2])
            key_cache[block, :, place] = key[token]
            value_cache[block, :, place] = value[token]


@replaces
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, **given):
    """Causal, with every head its own keys, and no window or sinks."""
    for each in sequences(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[each.row])
        places = torch.arange(length)
        blocks = given["block_table"][each.row, places // key_cache.shape[2]]
        keys, values = (cache[blocks, :, places % cache.shape[2]].float() for cache in (key_cache, value_cache))
        scores = given["scale"] * torch.einsum("qhd,khd->hqk", query[each.tokens].float(), keys)
        scores[:, places > places[length - each.length :, None]] = -torch.inf
        output[each.tokens] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
