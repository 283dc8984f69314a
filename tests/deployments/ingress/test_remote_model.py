from rayllm import SamplingParams
from rayllm.deployments.ingress.remote_model import Link, RemoteModel
from rayllm.deployments.settings import ModelSettings
from tests.checkpoints import make_checkpoint


def test_under_one_seed_each_ingress_hands_out_its_own_seeds_and_repeats_them(tmp_path):
    settings = ModelSettings.parse({"model": str(make_checkpoint(tmp_path)), "engine": {"seed": 0}})

    def seeds(rank):
        processor = RemoteModel(settings, Link(None, None, None, None, None, 600, rank)).input_processor
        return {one.params.seed for one in processor.make_requests({"a": [1], "b": [1]}, SamplingParams(), None)}

    assert seeds(1) == seeds(1) and len(seeds(0) | seeds(1)) == 4
