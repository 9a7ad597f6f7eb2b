import pytest

from peerfl.support.signals import is_interrupt


@pytest.mark.parametrize("root", [KeyboardInterrupt, ValueError])
def test_an_interrupt_is_found_among_the_causes_even_if_they_go_round(root):
    outer, inner = ImportError(), root()
    outer.__cause__ = inner.__cause__ = inner
    assert is_interrupt(outer) == (root is KeyboardInterrupt)
