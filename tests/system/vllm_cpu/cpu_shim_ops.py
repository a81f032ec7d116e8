"""Plain-torch stand-ins for the C++ ops of vLLM's CPU runner. Causal decoders, greedy only."""

import torch

OPS = {}


def op(fn):
    OPS[fn.__name__] = fn
    return fn


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.prepack_moe_weight = prepack_moe_weight
    torch.ops._C.cpu_fused_moe = cpu_fused_moe


def prepack_moe_weight(weight, packed, isa):
    """It moves every row, as a real packing does, so a weight that is packed twice or never gives other tokens."""
    packed.copy_(weight.roll(1, dims=1))


def cpu_fused_moe(out, hidden, w13, w2, w13_bias, w2_bias, topk_weights, topk_ids, skip_weighted, activation, isa):
    assert (w13_bias, w2_bias, skip_weighted, activation) == (None, None, False, "silu")
    out.zero_()
    for expert in range(len(w13)):
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = (hidden[tokens] @ w13[expert].roll(-1, dims=0).T).chunk(2, dim=-1)
        result = (torch.nn.functional.silu(gate) * up) @ w2[expert].roll(-1, dims=0).T
        out.index_add_(0, tokens, (result * topk_weights[tokens, choices, None]).to(out.dtype))


def spans(idx, starts):
    starts = starts.tolist()
    return [(b, r, starts[b], starts[b + 1]) for b, r in enumerate(idx.tolist())]


@op
def prepare_prefill_inputs_cpu(ids, nxt, idx, starts, all_ids, prefill_len, computed):
    for _, r, s, e in spans(idx, starts):
        done, n = int(computed[r]), int(prefill_len[r])
        if done < n:
            ids[s:e] = all_ids[r, done : done + e - s]
            for k in range(nxt.shape[0]):
                p = done + e - s + k
                nxt[k, r] = all_ids[r, p] if p < n else 0


@op
def prepare_pos_seq_lens_cpu(idx, starts, computed, pos, seq_lens):
    seq_lens[len(idx) :] = 0
    for b, r, s, e in spans(idx, starts):
        done = int(computed[r])
        seq_lens[b] = done + e - s
        pos[s:e] = torch.arange(done, done + e - s)


@op
def combine_sampled_and_draft_tokens_cpu(ids, idx, last, starts, seq_lens, prefill_len, draft, cu, n, new):
    assert (n, new) == (len(idx), 1), "no speculative decoding"
    for b, r, _, e in spans(idx, starts):
        if seq_lens[b] > prefill_len[r]:
            ids[e - 1] = last[r].item()
    return starts[1 : n + 1].long() - 1


@op
def post_update_cpu(idx, computed, last, bins, sampled, n_sampled, n_rejected, starts, all_ids, total):
    for b, r in enumerate(idx.tolist()):
        if r < 0:
            continue
        for t in sampled[b, : int(n_sampled[b])].tolist():
            last[r] = all_ids[r, int(total[r])] = t
            total[r] += 1
            if bins is not None:
                bins[r, t] += 1
        computed[r] += (0 if starts is None else starts[b + 1] - starts[b]) - n_rejected[b]


@op
def gather_block_table_cpu(table, out, idx, num_blocks, rows):
    for b, r in enumerate(idx.tolist()):
        n = int(num_blocks[r])
        out[b, :n] = table[r, :n]


@op
def compute_slot_mapping_cpu(table, slots, idx, starts, pos, block, enabled, pad):
    slots.fill_(pad)
    for _, r, s, e in spans(idx, starts) if enabled else ():
        slots[s:e] = table[r, pos[s:e] // block].long() * block + pos[s:e] % block


@op
def gumbel_sample_cpu(logits, idx, temperature, *_):
    assert not temperature[idx].any(), "greedy only: pass temperature=0"
    return logits.argmax(-1)


@op
def cpu_attn_get_scheduler_metadata(**_):
    return None


@op
def cpu_attn_reshape_and_cache(k, v, k_cache, v_cache, slots, *_, **__):
    keep = (slots >= 0).nonzero()[:, 0]
    block, off = slots[keep] // k_cache.shape[2], slots[keep] % k_cache.shape[2]
    k_cache[block, :, off], v_cache[block, :, off] = k[keep], v[keep]


@op
def cpu_attention_with_kv_cache(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    alibi_slopes,
    sliding_window,
    block_table,
    softcap,
    s_aux,
    **_,
):
    assert (causal, alibi_slopes, s_aux, sliding_window, bool(softcap)) == (True, None, None, -1, False)
    for b, n, s, e in spans(seq_lens, query_start_loc):
        blocks = block_table[b, : -(-n // key_cache.shape[2])].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :n].float() for c in (key_cache, value_cache))
        mask = torch.arange(n) <= torch.arange(n - (e - s), n)[:, None]
        output[s:e] = torch.nn.functional.scaled_dot_product_attention(
            query[s:e].transpose(0, 1).float(), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)
