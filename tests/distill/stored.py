import json

from twostroke.distill.storage import AnswerStore


def read_answers(options):
    """Every answer in the work folder of these options."""
    aux_layers = json.loads((options.work_dir / "answers.json").read_text())["taps"]
    store = AnswerStore(options.work_dir, {}, aux_layers)
    blocks = range(len(list(options.work_dir.glob("answers-*"))))
    return [answer for block in blocks for answer in store.read(block, bool(aux_layers))]
