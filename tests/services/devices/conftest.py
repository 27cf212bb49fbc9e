import pytest
from services.devices.rooms import care_room


@pytest.fixture
def room(tmp_path, home):
    """The example's, with its gateway not yet started."""
    with care_room(tmp_path) as made:
        yield made
