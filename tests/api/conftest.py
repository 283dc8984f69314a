import pytest

from tests.api.scripted import ScriptedModel, make_llm, serving
from tests.chat.templates import TEMPLATES, tokenizer_for


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """It has tools in XML, and its prompt opens a thought."""
    with make_llm(tmp_path_factory.mktemp("scripted"), tokenizer_for(TEMPLATES["xml"])) as llm:
        yield ScriptedModel(llm)


@pytest.fixture(scope="session")
def url(model):
    with serving(model) as url:
        yield url
