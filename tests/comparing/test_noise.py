"""The two tricks that make gradients comparable: repeatable noise, and compression."""

import pytest
import torch
import torch.nn.functional as F

from helpers.comparing.gaps import compress, distance
from helpers.comparing.noise import RepeatableNoise

# Each takes the batch size and the padded length, and returns (sample, time, ...) values.
DRAWS = {
    "randn_like": lambda n, t: torch.randn_like(torch.empty(n, t, 3)),
    "time first": lambda n, t: torch.rand(t, n).T,
    "randint": lambda n, t: torch.randint(5, 1000, (n, t)),
    "normal": lambda n, t: torch.normal(torch.ones(n, t), 2.0),
    "bernoulli": lambda n, t: torch.bernoulli(torch.full((n, t, 9), 0.3)),
    "multinomial": lambda n, t: torch.multinomial(torch.ones(n, 99), 5),
    "gumbel": lambda n, t: F.gumbel_softmax(torch.zeros(n, t, 4)),
}


def shapes_of(draw, samples):
    with RepeatableNoise(samples, {}) as noise:
        draw(samples, 5)
    return noise.shapes


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_sample_gets_the_same_noise_in_a_share_and_in_the_whole_batch(draw):
    with RepeatableNoise(4, {n: shapes_of(draw, n) for n in (2, 3)}):
        whole, share = draw(8, 8), draw(4, 5)
    torch.testing.assert_close(whole[4:, :5], share)
    assert not torch.equal(share[0], share[1])


def test_the_noise_keeps_its_distribution():
    with RepeatableNoise(1, {}):
        normal, integers = torch.randn(200, 200), torch.randint(3, 7, (200, 200))
    four_sigma = 4 / 200
    assert abs(normal.mean()) < four_sigma and abs(normal.std() - 1) < four_sigma
    assert abs((normal[1:] * normal[:-1]).mean()) < four_sigma
    assert integers.unique().tolist() == [3, 4, 5, 6]


def test_dropout_is_off_in_training_mode_even_inside_attention():
    x = torch.randn(2, 2, 4, 8)
    with RepeatableNoise(2, {}):
        dropped = F.dropout(x, 0.3), F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
    torch.testing.assert_close(dropped, (x, F.scaled_dot_product_attention(x, x, x)))


def test_compression_keeps_distances_even_when_all_rows_are_alike():
    torch.manual_seed(0)
    one = torch.randn(256).repeat(4096)
    other = one + 0.1 * torch.randn_like(one)
    compressed = [compress(vector.split(300_000)) for vector in (other, one)]
    assert distance(*compressed) == pytest.approx(distance(other, one), rel=4 * (2 / 2**16) ** 0.5)
