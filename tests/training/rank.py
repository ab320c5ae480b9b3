"""What the MPI tests start: `cnnlab train` once for each list of arguments in a JSON file.

Starting ranks is slow, so one job makes several runs. Besides cnnlab's flags, a run can have
"emulator", and {"step": n, "rank": r, "signal": s} to send a rank a signal in that step.
A list holds, for each rank, the plan that its stand-in card finds the fastest.
A word such as "seed=RANK" gets the rank's number. On a stand-in card, each rank leaves a file
cards-RANK.json that says what it used.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

from cnnlab.backends import cuda
from cnnlab.cli.main import main
from cnnlab.run import running
from cnnlab.support import machine
from cnnlab.training.step import Step
from tests.backends.cuda.conv import planted
from tests.simulation import stand_in

RUN = Step.run


def signalling(when, step, samples, tick, *others):
    if when and (tick.step, machine.place.rank) == (when["step"], when["rank"]):
        os.kill(os.getpid(), when["signal"])
    RUN(step, samples, tick, *others)


def train(words):
    rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    words = [word.replace("RANK", rank) if isinstance(word, str) else word for word in words]
    if "emulator" in words:
        from tests.simulation.emulator import EmulatedDevice

        cuda.open_gpu = partial(cuda.CudaBackend, EmulatedDevice())
    if fastest := next((word for word in words if isinstance(word, list)), None):
        from tests.simulation.stand_in import cards

        planted.hurry()
        planted.plant(cards.visible()[int(rank)].emulator, *fastest[int(rank)])
    when = next((word for word in words if isinstance(word, dict)), None)
    Step.run = lambda *arguments: signalling(when, *arguments)
    return main(["train", *(word for word in words if word not in ("emulator", when, fastest))])


def note_the_cards():
    from tests.simulation.stand_in import cards, graphs, nccl

    opened = [card.slot for card in cards.visible() if card.is_open]
    used = {"open": opened, "sums": nccl.sums, "replays": graphs.replays}
    used["tiles"] = sorted(planted.TILES_RUN)
    Path(f"cards-{machine.place.rank}.json").write_text(json.dumps(used))


if __name__ == "__main__":
    running._write_report = lambda record: None
    status = max(train(words) for words in json.loads(Path(sys.argv[1]).read_text()))
    if stand_in.is_active():
        note_the_cards()
    sys.exit(status)
