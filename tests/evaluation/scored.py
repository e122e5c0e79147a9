from tsm.config import load_config
from tsm.evaluation.evaluate import Evaluation


def predictions_of(model, data, config):
    job = Evaluation(load_config(config))
    job.add(model, data, None, {})
    return job.predict()
