import hypothesis
import pytest
from problems import save_unet

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def unet_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unet")
    save_unet(folder)
    return folder
