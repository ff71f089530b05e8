import pytest

from tests.commands import write_jsonl
from tests.studies.helpers import paragraphs, text_dataset


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Two datasets of prose, one of code, and prose that none has."""
    folder, prose = tmp_path_factory.mktemp("arms"), paragraphs("prose")
    text_dataset(folder / "prose", prose[:300])
    text_dataset(folder / "little", prose[300:330])
    text_dataset(folder / "code", paragraphs("code")[:200])
    write_jsonl(folder / "held.jsonl", prose[330:345])
    return folder
