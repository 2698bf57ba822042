import pytest
from commands import run


@pytest.fixture(scope="session")
def searched(unet_folder, tmp_path_factory):
    """A folder with plan-2.json."""
    folder = tmp_path_factory.mktemp("searched")
    run("search", unet_folder, "--steps", 2, "--out", folder)
    return folder
