from tsm.config import load_config
from tsm.distributed import join
from tsm.evaluation.subject import open_subject


def predictions_of(model, data, config):
    config = load_config(config)
    subject = open_subject(model, data, config, join(config.device), "auto", None)
    return subject.scorer(config.eval, 8).predict(subject.engine)
