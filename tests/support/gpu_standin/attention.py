"""CUDA's fused attention operators, in plain torch, with the rules that the real ones have for shapes and strides."""

import torch


def add_operators(aten: torch.library.Library) -> None:
    torch.backends.cuda.is_flash_attention_available = lambda: True
    aten.impl("_flash_attention_forward", _flash, "CUDA")
    aten.impl("_flash_attention_backward", _flash_backward, "CUDA")
    aten.impl("_scaled_dot_product_efficient_attention", _efficient, "CUDA")
    aten.impl("_scaled_dot_product_efficient_attention_backward", _efficient_backward, "CUDA")


def _forward(query, key, value, bias, scale):
    """On (..., heads, tokens, size) tensors."""
    key, value = (each.float().repeat_interleave(query.shape[-3] // key.shape[-3], -3) for each in (key, value))
    logits = query.float() @ key.mT * scale + bias
    return (logits.softmax(-1) @ value).to(query.dtype), logits.logsumexp(-1)


def _backward(grad, query, key, value, out, lse, bias, scale):
    dtype, copies = query.dtype, query.shape[-3] // key.shape[-3]
    key, value = (each.float().repeat_interleave(copies, -3) for each in (key, value))
    grad, query = grad.float(), query.float()
    weights = (query @ key.mT * scale + bias - lse[..., None]).exp()
    inner = weights * (grad @ value.mT - (grad * out).sum(-1, keepdim=True)) * scale
    shared = (each.unflatten(-3, (-1, copies)).sum(-3) for each in (inner.mT @ query, weights.mT @ grad))
    return [each.to(dtype) for each in (inner @ key, *shared)]


def _check_layout(*tensors):
    for tensor in tensors:
        assert tensor.dtype == tensors[0].dtype
        assert tensor.shape[-1] % 8 == 0
        assert tensor.stride(-1) == 1


def _flash_bias(query, key, starts, key_starts, longest, longest_keys, is_causal, left, right):
    """Each sequence's diagonal ends in its last query and its last key."""
    assert (query.dim(), query.itemsize, starts.dtype, key_starts.dtype) == (3, 2, torch.int32, torch.int32)
    assert longest > 1
    left, right = (-1 if side is None or side >= longest_keys else side for side in (left, 0 if is_causal else right))
    if left >= 0 or right >= 0:
        left, right = (longest_keys if side < 0 else side for side in (left, right))

    def places(count, starts, longest):
        tokens = torch.arange(count, device=starts.device)
        sequences = (tokens[:, None] >= starts[1:]).sum(1)
        return sequences, tokens - starts[sequences + 1], tokens - starts[sequences] < longest

    sequences, from_end, is_reached = places(len(query), starts, longest)
    key_sequences, keys_from_end, is_key_reached = places(len(key), key_starts, longest_keys)
    is_seen = (sequences[:, None] == key_sequences) & is_reached[:, None] & is_key_reached
    if left >= 0:
        ahead = keys_from_end - from_end[:, None]
        is_seen &= (ahead >= -left) & (ahead <= right)
    return is_seen.float().log()


def _flash(query, key, value, *args, scale, window_size_left=None, window_size_right=None):
    *lengths, dropout, is_causal, _ = args
    assert not dropout
    _check_layout(query, key, value)
    bias = _flash_bias(query, key, *lengths, is_causal, window_size_left, window_size_right)
    out, lse = _forward(*(each.transpose(0, 1) for each in (query, key, value)), bias, scale)
    return out.transpose(0, 1).contiguous(), lse, *(query.new_empty(0) for _ in range(3))


def _flash_backward(grad, query, key, value, out, lse, *args, scale, window_size_left=None, window_size_right=None):
    *lengths, _, is_causal, _, _ = args
    _check_layout(grad, query, key, value, out)
    assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((query.shape[1], len(query)), torch.float32, True)
    bias = _flash_bias(query, key, *lengths, is_causal, window_size_left, window_size_right)
    grads = _backward(*(each.transpose(0, 1) for each in (grad, query, key, value, out)), lse, bias, scale)
    return tuple(each.transpose(0, 1).contiguous() for each in grads)


def _efficient_bias(query, key, bias, is_causal):
    """The causal diagonal begins in the first query and the first key."""
    assert query.shape[1] == key.shape[1]
    if bias is not None:
        assert (bias.shape, bias.dtype) == ((*query.shape[:3], key.shape[2]), query.dtype)
        assert bias.stride(2) % 8 == 0 or query.shape[2] == 1
    is_seen = query.new_ones(query.shape[2], key.shape[2], dtype=torch.float32)
    return (is_seen.tril() if is_causal else is_seen).log() + (0 if bias is None else bias)


def _efficient(query, key, value, bias, _with_lse, dropout=0.0, is_causal=False, *, scale):
    assert not dropout
    _check_layout(query, key, value)
    out, lse = _forward(query, key, value, _efficient_bias(query, key, bias, is_causal), scale)
    lse = torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf)
    return out, lse, *(torch.empty((), dtype=torch.long) for _ in range(2))


def _efficient_backward(
    grad, query, key, value, bias, out, lse, _seed, _offset, _dropout, _wanted, is_causal=False, *, scale
):
    _check_layout(grad, query, key, value, out)
    assert out.transpose(1, 2).is_contiguous()
    assert (lse.shape[-1] % 32, lse.is_contiguous()) == (0, True)
    bias = _efficient_bias(query, key, bias, is_causal)
    return *_backward(grad, query, key, value, out, lse[..., : query.shape[2]], bias, scale), query.new_empty(0)
