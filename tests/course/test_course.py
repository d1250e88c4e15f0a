import pytest
import torch

from helpers import course, expect_error


@pytest.mark.parametrize(("split", "count"), [("train", 8000), ("test", 2000)])
def test_the_images(split, count):
    images, labels = course.fashion_mnist(split).tensors
    assert images.shape == (count, 1, 28, 28) and set(labels.tolist()) == set(range(10))
    assert abs(images.mean()) < 0.02 and abs(images.std() - 1) < 0.02
    images.zero_()
    assert course.fashion_mnist(split).tensors[0].any(), "a learner's edit reached the cache"


def test_ranks_share_the_global_batches_of_one_process():
    whole = course.batches(3000, steps=3, seed=1)  # The third is from a second epoch.
    ranks = [course.batches(3000, steps=3, seed=1, rank=rank, world_size=2) for rank in (0, 1)]
    for (images, _), (first, _), (second, _) in zip(whole, *ranks, strict=True):
        assert torch.equal(images, torch.cat([first, second]))


def test_bad_arguments():
    for call, words in [
        (lambda: course.fashion_mnist("val"), "'train' or 'test'"),
        (lambda: course.batches(9000, 1), "from 1 to 8000"),
        (lambda: course.batches(10, 1, world_size=4), "does not divide"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_expect_error_shows_the_error_without_a_traceback(capsys):
    with expect_error(ValueError, match="inner"):
        raise ValueError('outer\nTraceback (most recent call last):\n  File "/a/b.py"\ninner')
    assert capsys.readouterr().out == "ValueError: outer\ninner\n"


def test_expect_error_can_fail():
    with pytest.raises(AssertionError, match="raised nothing"), expect_error(ValueError):
        pass
    with pytest.raises(KeyError), expect_error(ValueError):
        raise KeyError
    with pytest.raises(ValueError, match="other"), expect_error(ValueError, match="this"):
        raise ValueError("other")


def test_training_takes_one_thread_and_gives_the_others_back():
    model, seen, before = course.convnet(), set(), torch.get_num_threads()
    model.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    torch.set_num_threads(3)
    try:
        course.train(model, course.batches(4, 1))
        course.accuracy(model)
        assert seen == {1} and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
