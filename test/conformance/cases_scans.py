"""The conformance cases of linear attention, its causal convolution and the selective scan.

Each exports as an op of memopt's domain, and is otherwise its definition, token by token.
"""

import torch
import torch.nn.functional as nn
from memopt.exporting import ops, scans

from cases import case, integers


def recur(query, key, value, decay, rate, state, scale, delta):
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    outputs = []
    for q, k, v, g, r in zip(*(x.unbind(1) for x in (query, key, value, decay, rate)), strict=True):
        state = state * g.exp().reshape(*state.shape[:2], -1, 1)
        written = r[..., None] * (v - delta * (k[..., None] * state).sum(2))
        state = state + k[..., None] * written[..., None, :]
        outputs.append(scale * (q[..., None] * state).sum(2))
    return torch.stack(outputs, 1), state


def linear(name, delta, tokens, heads, sizes, forgetting=0.1, cuts=None, by_feature=False):
    """Its result holds the output and the last state, so that both get a gradient."""

    def layer(query, key, value, decay, rate, state, *is_cut):
        key, decay = nn.normalize(key, dim=3), -forgetting * nn.softplus(decay)
        decay = torch.where(*is_cut, -torch.inf, decay) if is_cut else decay
        attend = scans.linear_attention if torch.compiler.is_exporting() else recur
        results = attend(query, key, value, decay, rate.sigmoid(), state, scale=0.5, delta=delta)
        return torch.cat([result.flatten() for result in results])

    keys, gates = (*tokens, heads[0], sizes[0]), (*tokens, heads[1])
    decays = (*gates, sizes[0]) if by_feature else gates
    shapes = (keys, keys, (*gates, sizes[1]), decays, gates, (tokens[0], heads[1], *sizes))
    data = [integers(cuts, *decays) == 0] if cuts else []
    case(name, layer, *shapes, *data, kernel="linear_attention", dynamo=True)


linear("delta_rule", 1, (1, 150), (1, 2), (128, 128), forgetting=0.02, cuts=150)
linear("delta_rule_odd_sizes", 1, (2, 70), (2, 4), (7, 9), forgetting=3.0)
linear("delta_rule_by_feature", 1, (2, 75), (1, 2), (44, 40), cuts=60, by_feature=True)
linear("mamba2", 0, (2, 129), (1, 3), (96, 72), cuts=90)
linear("mamba2_wide_state", 0, (1, 40), (1, 1), (256, 16))


def causal(name, shape, taps, silu):
    def layer(x, weight, bias):
        if torch.compiler.is_exporting():
            return ops.emit("CausalConv", x, weight, bias, silu=silu)
        padded = nn.pad(x.transpose(1, 2), (taps - 1, 0))
        sums = nn.conv1d(padded, weight[:, None], bias, groups=shape[2]).transpose(1, 2)
        return nn.silu(sums) if silu else sums

    kernel = "causal_convolution" if taps <= 16 else "fused"
    case(name, layer, shape, (shape[2], taps), (shape[2],), kernel=kernel, dynamo=True)


causal("causal_convolution", (2, 141, 72), taps=4, silu=1)
causal("causal_convolution_longer_than_its_rows", (3, 5, 7), taps=16, silu=0)
causal("causal_convolution_of_many_taps", (1, 20, 4), taps=17, silu=1)


def selective(name, shape, features):
    def layer(x, steps, keys, queries, decays):
        steps, decays = 0.2 * nn.softplus(steps), -decays.exp()
        if torch.compiler.is_exporting():
            return ops.emit("SelectiveScan", x, steps, keys, queries, decays)
        state, outputs = 0, []
        for token in range(shape[1]):
            step = steps[:, token, :, None]
            written = step * x[:, token, :, None] * keys[:, token, None]
            state = (step * decays).exp() * state + written
            outputs.append((state * queries[:, token, None]).sum(2))
        return torch.stack(outputs, 1)

    probes = (*shape[:2], features)
    shapes = (shape, shape, probes, probes, (shape[2], features))
    case(name, layer, *shapes, kernel="selective_scan", dynamo=True)


selective("selective_scan", (2, 37, 70), features=16)
selective("selective_scan_wide_state", (1, 11, 9), features=67)
