"""Generated text and a tiny transformer, for the lesson and the lab on batches of tokens."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DOMAINS = ("news", "code", "maths", "chat")
WORDS = 24  # In each domain. Token number `domain * WORDS + word` is that word of that domain.
LONGEST = 64  # Tokens in a document.
WIDTH = 32


def text(domain: int, rows: int, length: int, seed: int = 0) -> Tensor:
    """Return `rows` texts of one domain, each with `length` tokens.

    A domain is a rule for the next word. Each word has a usual and a rare successor, which differ
    between the domains. So a model needs the domain as well as the last word.
    """
    rule = torch.Generator().manual_seed(domain)
    successors = torch.stack([torch.randperm(WORDS, generator=rule) for _ in range(2)])
    generator = torch.Generator().manual_seed(len(DOMAINS) * (seed + 1) + domain)
    words = [torch.randint(WORDS, (rows,), generator=generator)]
    for rare in torch.rand(length - 1, rows, generator=generator) < 0.1:
        words.append(successors[rare.long(), words[-1]])
    return domain * WORDS + torch.stack(words, dim=1)


def documents(count: int, seed: int = 0) -> list[Tensor]:
    """Return documents of 2 to 64 tokens. As in real data, most are short, and a few are long."""
    # Evenly spaced quantiles of a log-normal distribution, in a random order.
    quantiles = torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    lengths = (2.46 + 0.8 * quantiles).exp().round().clamp(2, LONGEST).long()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    texts = [text(domain, count, LONGEST, seed) for domain in range(len(DOMAINS))]
    return [
        texts[index % len(DOMAINS)][index, :length].clone()
        for index, length in enumerate(lengths[order].tolist())
    ]


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Transformer(nn.Module):
    """A language model with one block and learned positions. `mlp` makes the block's second half.

    In a trained language model, the tokens of one domain have similar vectors. This model has that
    from the start: a token's vector is its word's plus its domain's, and so is its logit.
    """

    def __init__(self, mlp: Callable[[], nn.Module] = _mlp) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.domains = nn.Embedding(len(DOMAINS), WIDTH)
        self.positions = nn.Embedding(LONGEST, WIDTH)
        nn.init.normal_(self.positions.weight, std=0.3)
        self.attention = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = mlp()
        self.head = nn.Linear(WIDTH, len(DOMAINS) + WORDS)

    def forward(
        self, tokens: Tensor, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """Return the logits of each next token, for `tokens` of shape (rows, length) or (length,).

        `mask[i, j]` is True where token i may read token j. By default, each token reads all the
        tokens up to itself, and the positions count from 0.
        """
        if positions is None:
            positions = torch.arange(tokens.shape[-1], device=tokens.device)
        x = self.words(tokens % WORDS) + self.domains(tokens // WORDS) + self.positions(positions)
        queries, keys, values = self.attention(F.rms_norm(x, [WIDTH])).chunk(3, dim=-1)
        x = x + F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None)
        x = x + self.mlp(F.rms_norm(x, [WIDTH]))
        domains, words = self.head(F.rms_norm(x, [WIDTH])).split([len(DOMAINS), WORDS], dim=-1)
        return (domains.unsqueeze(-1) + words.unsqueeze(-2)).flatten(-2)
