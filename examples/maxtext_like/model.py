"""A decoder-only transformer over bytes, with rotary positions and tied embeddings."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from settings import Config

VOCAB_SIZE = 256


def _rotate(x: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to [batch, length, heads, head_dim]."""
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    sin, cos = jnp.sin(angles).astype(x.dtype), jnp.cos(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        heads = (c.base_num_query_heads, c.head_dim)
        query, key, value = (
            nn.DenseGeneral(heads, use_bias=False, dtype=c.dtype, name=name)(x)
            for name in ("query", "key", "value")
        )
        x = jax.nn.dot_product_attention(_rotate(query), _rotate(key), value, is_causal=True)
        return nn.DenseGeneral(
            c.base_emb_dim, axis=(-2, -1), use_bias=False, dtype=c.dtype, name="out"
        )(x)


class Mlp(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        x = nn.gelu(nn.Dense(c.base_mlp_dim, use_bias=False, dtype=c.dtype, name="wi")(x))
        return nn.Dense(c.base_emb_dim, use_bias=False, dtype=c.dtype, name="wo")(x)


class Layer(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        x += Attention(c, name="attention")(nn.RMSNorm(dtype=c.dtype, name="attention_norm")(x))
        return x + Mlp(c, name="mlp")(nn.RMSNorm(dtype=c.dtype, name="mlp_norm")(x))


class Transformer(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns the logits of the byte that follows each of `tokens`."""
        c = self.config
        embed = nn.Embed(VOCAB_SIZE, c.base_emb_dim, dtype=c.dtype, name="embed")
        x = embed(tokens)
        for index in range(c.base_num_decoder_layers):
            x = Layer(c, name=f"layer_{index}")(x)
        return embed.attend(nn.RMSNorm(dtype=c.dtype, name="final_norm")(x)).astype(jnp.float32)


def flops_per_token(c: Config) -> int:
    """Matrix FLOPs of a forward and a backward pass, counted as MaxText does."""
    width = c.base_num_query_heads * c.head_dim
    weights = 2 * c.base_emb_dim * c.base_mlp_dim + 4 * c.base_emb_dim * width
    attention = c.max_target_length * width  # Scores and values, each halved by the causal mask.
    return 6 * (c.base_num_decoder_layers * (weights + attention) + c.base_emb_dim * VOCAB_SIZE)
