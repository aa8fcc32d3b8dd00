"""Operations that only CUDA has, in terms of the CPU's. Tests hold them to torch's definitions."""

import torch

aten = torch.ops.aten


def biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (biased(from_input, input_bias) + biased(from_hidden, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new = f * cell + i * g
    return o * new.tanh(), new, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(of_hidden, of_new, cell, new, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    of_hidden, of_new = (torch.zeros_like(new) if t is None else t for t in (of_hidden, of_new))
    total = of_hidden * o * (1 - new.tanh() ** 2) + of_new
    parts = total * g * i * (1 - i), total * cell * f * (1 - f), total * i * (1 - g**2)
    gates = torch.cat([*parts, of_hidden * new.tanh() * o * (1 - o)], 1)
    return gates, total * f, gates.sum(0) if has_bias else None


def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    ir, iz, inew = biased(from_input, input_bias).chunk(3, 1)
    hr, hz, hnew = biased(from_hidden, hidden_bias).chunk(3, 1)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (inew + r * hnew).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hnew], 1)


def gru_cell_backward(gradient, workspace, has_bias):
    r, z, n, hidden, hnew = workspace.chunk(5, 1)
    of_z, of_n = gradient * (hidden - n) * z * (1 - z), gradient * (1 - z) * (1 - n**2)
    of_r = of_n * hnew * r * (1 - r)
    gates = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
    return *gates, gradient * z, *(each.sum(0) if has_bias else None for each in gates)


def batch_norm(*arguments):
    return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


def batch_norm_backward(x, gradient, *statistics_eps_and_reserve):
    *statistics, eps, _ = statistics_eps_and_reserve
    return aten.native_batch_norm_backward(gradient, x, *statistics, True, eps, [True] * 3)


def rms_norm(x, shape, weight, eps):
    axes = [*range(-len(shape), 0)]
    scale = (x.square().mean(axes, keepdim=True) + (eps or torch.finfo(x.dtype).eps)).rsqrt()
    return x * scale if weight is None else x * scale * weight, scale


def rms_norm_backward(gradient, x, shape, scale, weight, wanted):
    axes, y = [*range(-len(shape), 0)], x * scale
    inner = gradient if weight is None else gradient * weight
    of_x = scale * (inner - y * (inner * y).mean(axes, keepdim=True))
    of_weight = (gradient * y).reshape(-1, *shape).sum(0)
    return of_x if wanted[0] else None, of_weight if wanted[1] else None


def softmax(op):
    return lambda x, axis, to_float: op(x.float() if to_float else x, axis, False)


def softmax_backward(op):
    return lambda gradient, y, axis, dtype: op(gradient, y, axis, y.dtype).to(dtype)


ON_CPU = {
    aten._thnn_fused_lstm_cell.default: lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: gru_cell,
    aten._thnn_fused_gru_cell_backward.default: gru_cell_backward,
    aten.cudnn_batch_norm.default: batch_norm,
    aten.cudnn_batch_norm_backward.default: batch_norm_backward,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    **{op: softmax(op) for op in (aten._softmax.default, aten._log_softmax.default)},
    **{
        op: softmax_backward(op)
        for op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
    },
}
