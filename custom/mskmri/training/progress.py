"""A bar for each epoch, a line after it, and TensorBoard logs."""

from __future__ import annotations

import time
from typing import Any

from ignite.engine import Engine, Events
from tqdm import tqdm

from mskmri import distributed
from mskmri.console import log, progress


class Progress:
    """A handler that shows `engine.state.run`. List it after `Run`."""

    def __init__(self) -> None:
        self._board: Any = None

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.EPOCH_STARTED, self._open_bar)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._advance)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._report)
        engine.add_event_handler(Events.COMPLETED, lambda: self._board and self._board.close())

    def _start(self, engine: Engine) -> None:
        self._began, self._first = time.monotonic(), engine.state.iteration
        if distributed.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(engine.state.run.folder))
        log.info(f"Training on {engine.state.device}. Logs and checkpoints: {engine.state.run.folder}")

    @staticmethod
    def _title(engine: Engine) -> str:
        return f"Epoch {engine.state.epoch}/{engine.state.max_epochs}"

    def _open_bar(self, engine: Engine) -> None:
        self._bar = progress(None, self._title(engine), total=engine.state.epoch_length, unit="update")

    def _time_left(self, engine: Engine) -> str:
        state = engine.state
        pace = (time.monotonic() - self._began) / (state.iteration - self._first)
        return tqdm.format_interval(pace * (state.max_epochs * state.epoch_length - state.iteration))

    def _advance(self, engine: Engine) -> None:
        self._bar.set_postfix_str(f"{self._time_left(engine)} left in all", refresh=False)
        self._bar.update()

    def _report(self, engine: Engine) -> None:
        self._bar.close()
        row = engine.state.run.history[-1]
        scores = {key: row[key] for key in ("train_loss", "val_loss", "val_auc") if key in row}
        line = "  ".join(f"{key} {value:.4f}" for key, value in scores.items())
        best = "  best" if row["epoch"] == engine.state.run.best_epoch else ""
        log.info(f"{self._title(engine)}  {line}  {row['seconds']:.0f} s, {self._time_left(engine)} left{best}")
        if self._board:
            for key, value in (scores | {"learning_rate": row["learning_rate"]}).items():
                self._board.add_scalar(key, value, row["epoch"])
            self._board.flush()
