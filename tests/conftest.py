import jax
import matplotlib.pyplot as plt
import pytest

plt.switch_backend("agg")
_compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _compiles.append(event) if "backend_compile" in event else None
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def compiles():
    """The XLA compilations since the test began, or since the list was cleared."""
    _compiles.clear()
    return _compiles
