"""--track: a Weights & Biases run for each seed. Once begun, no fault in it stops training."""

import contextlib
import json
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ct_core.storage import Config
from ct_core.support import BadInputError, plain, printable, warn

Point = tuple[int, Mapping[str, float]]  # the env's steps so far, and the scalars there


class Tracker:
    """The wandb runs of one command. They share a background process, and so its failure."""

    def __init__(self) -> None:
        """Fails before any folder is made, if tracking cannot work."""
        for word in (*sys.argv, str(Path.cwd())):  # wandb records these
            if word != word.encode(errors="replace").decode():
                raise BadInputError(f"--track: wandb takes only UTF-8, and {word} is not")
        import wandb  # only with --track: the import takes a second

        self._wandb: Any = wandb
        self._runs: dict[Path, Any] = {}
        try:
            self._online = wandb.setup().settings.mode not in ("offline", "disabled", "dryrun")
            if self._online:
                wandb.login()
        except wandb.Error as error:
            raise BadInputError(f"--track: {error} (or set WANDB_MODE=offline)") from error

    def start(self, folder: Path, config: Config, env_steps: int, history: Iterable[Point]) -> None:
        """Begin or continue a seed's run, and send what it lacks of the `history`.

        wandb drops a step that it has passed. So if the run has a row beyond the `env_steps`
        from which training resumes, a new run takes its place, and `config` gets that one's id.
        """
        run = self._open(folder, config)
        if self._online and _next_step(run) > env_steps + 2:  # a video takes one more
            run.tags += ("superseded",)
            run.finish(exit_code=1)
            config["run_id"] = uuid.uuid4().hex
            run = self._open(folder, config)
        self._runs[folder], known = run, _next_step(run) if self._online else 0
        for steps, scalars in history if self._online else ():
            if steps >= known:
                self.log(folder, steps, scalars)

    def log(self, folder: Path, env_steps: int, scalars: Mapping[str, float]) -> None:
        if run := self._runs.get(folder):
            with self._surviving():
                # The row stays open for this step's score and video. A later step commits it.
                run.log({"global_step": env_steps, **scalars}, step=env_steps, commit=False)

    def log_video(self, folder: Path, file: Path, env_steps: int) -> None:
        if run := self._runs.get(folder):
            with self._surviving():
                video = self._wandb.Video(str(file), format="mp4")
                run.log({"global_step": env_steps, "videos": video}, commit=False)

    def conclude(self, folder: Path, summary: Mapping[str, Any]) -> None:
        if run := self._runs.get(folder):
            with self._surviving():
                run.summary.update(dict(summary))

    def finish(self, folder: Path, succeeded: bool) -> None:
        if run := self._runs.pop(folder, None):
            with self._surviving():
                run.finish(exit_code=0 if succeeded else 1)

    def _open(self, folder: Path, config: Config) -> Any:
        shown = json.loads(json.dumps(config, default=plain))
        try:
            return self._wandb.init(
                project=config["wandb_project_name"],
                entity=config["wandb_entity"],
                id=config["run_id"],
                name=printable(folder.resolve().name)[:128],  # the server's limit
                group=printable(config["exp_name"])[:128],
                config={key: printable(x) if isinstance(x, str) else x for key, x in shown.items()},
                resume="allow",
                reinit="create_new",
                settings=self._wandb.Settings(console="off", quiet=True),
            )
        except Exception as error:  # not all of them are a wandb.Error
            raise BadInputError(f"--track: {str(error) or type(error).__name__}") from error

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a dead background process shows as many kinds
            self._runs.clear()
            warn(
                f"wandb stopped ({type(error).__name__}: {error}). Training goes on without it, "
                "and --resume with --track sends what it missed."
            )
            with contextlib.suppress(Exception):
                self._wandb.teardown(exit_code=1)  # or it would try again at exit, and fail loudly


def _next_step(run: Any) -> int:
    if run.resumed:
        run.log({}, commit=False)  # until a first call, wandb 0.32 gives the step as 0
    return int(run.step)
