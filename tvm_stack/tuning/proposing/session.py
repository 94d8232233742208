"""Rounds of proposals for one kernel. The artifact and the records stay as they are."""

import contextlib
import dataclasses
import math
import shlex
import shutil
import time
from pathlib import Path

import msgspec

from tvm_stack.artifact.keys import Keys
from tvm_stack.autotune.tune_report import FileResult, Proposals, TuneReport
from tvm_stack.compiler.tuned.store import digest, write_whole
from tvm_stack.compiler.tuned.templates import with_changes
from tvm_stack.measure.catalog import read_catalog
from tvm_stack.measure.verdict import Rejected, Status
from tvm_stack.measure.worker import OutOfTime
from tvm_stack.tuning.candidates import CandidateFile
from tvm_stack.tuning.journal import Journal
from tvm_stack.tuning.proposing.endpoint import Endpoint, Reply, TooLongError
from tvm_stack.tuning.proposing.focus import furthest, profile_model, template_modules
from tvm_stack.tuning.proposing.prompt import MOST_CHARACTERS, Brief, Round, code_in, write_proposal
from tvm_stack.tuning.proposing.sandbox import SandboxedWorker
from tvm_stack.tuning.search import Search
from tvm_stack.tuning.session import kernel_result
from tvm_stack.tuning.site import Site

_FEWEST_CHARACTERS = 4000  # of a prompt


class _Turn(msgspec.Struct):
    author: str
    reply: Reply
    status: Status | None = None  # None until it has been tried
    detail: str = ""

    @property
    def verdict(self) -> str:
        return f"{self.status} ({self.detail})" if self.detail else str(self.status)


class _History(msgspec.Struct):
    """It is saved at each change, so that an interruption loses no reply that was paid for."""

    subject: str
    standing: str
    turns: list[_Turn] = []


class ProposingSession:
    def __init__(self, site: Site, endpoint: Endpoint, bubblewrap: str, keys: Keys | None) -> None:
        self._site, self._endpoint, self._bubblewrap, self._keys = site, endpoint, bubblewrap, keys
        setting, self._note = site.setting, site.progress.note
        key = digest(msgspec.json.encode([setting.subjects, setting.incumbents, setting.threads]))
        # The sandbox takes this for its folder of records. No build reads it.
        self._root = site.store.folder / "proposals" / f"{site.store.path.stem}.{key}"
        self._folder, self._characters = self._root / setting.profile.name, MOST_CHARACTERS

    def run(self, start: float) -> TuneReport:
        """`start` is when the budget began, by time.monotonic."""
        site, options = self._site, self._site.options
        with site.alone():
            history = self._history = self._resume()
            name, resumed = history.subject, sum(turn.status is not None for turn in history.turns)
            setting = dataclasses.replace(site.setting, subjects={name: site.setting.subjects[name]})
            if kernel := setting.incumbents[name].kernel:
                shutil.copyfile(site.store.folder / kernel, self._folder / kernel)
            worker = SandboxedWorker(self._bubblewrap, setting, options.timeout, self._root)
            journal, files = Journal(self._folder / "journal", False), list(self._files().values())
            self._search = Search(setting, worker, journal, site.schedule, {}, files, self._note)
            worker.deadline = end = start + options.budget
            with contextlib.closing(worker), contextlib.suppress(OutOfTime):
                self._search.survey()
                self._ask_and_try(worker, end)
        (line,), turns, winner = self._search.lines, history.turns, self._winner()
        tried = [turn for turn in turns if turn.status]
        usages = [turn.reply.usage for turn in turns if turn.reply.usage]
        tokens = sum(each.prompt_tokens for each in usages), sum(each.completion_tokens for each in usages)
        accept = shlex.join(["tvmstack", "tune", str(options.output), "--candidates", str(winner)])
        return TuneReport(
            artifact=str(options.output),
            target=setting.profile.name,
            device=site.device,
            threads=options.threads,
            changed=False,
            outcome=f"A proposal won, and is not in use. Read {winner}, and accept it with `{accept}`, "
            "which runs it with your rights."
            if winner
            else f"No proposal for {name} has won.",
            budget_seconds=options.budget,
            seconds=time.monotonic() - start,
            tried=len(tried) - resumed,
            resumed=resumed,
            exhausted=False,
            kernels=[
                msgspec.structs.replace(
                    kernel_result(line),
                    outcomes={str(x.status): sum(y.status == x.status for y in tried) for x in tried},
                    winner=winner and winner.name,
                )
            ],
            files=[
                FileResult(self._path(i).name, name, str(x.status), x.detail) for i, x in enumerate(tried)
            ],
            model={},
            records=None,
            proposals=Proposals(
                len(turns), *tokens, len(turns) - len(usages), str(winner) if winner else None
            ),
        )

    def _resume(self) -> _History:
        site = self._site
        if not site.options.restart:
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                return msgspec.json.decode((self._folder / "history").read_bytes(), type=_History)
        shutil.rmtree(self._root, ignore_errors=True)
        self._folder.mkdir(parents=True)
        setting = site.setting
        with site.progress.stage("Profiling the model"):
            catalog = read_catalog(setting.artifact, site.manifest, setting.choice.library)
            return _History(*furthest(profile_model(setting, self._keys), catalog))

    def _save(self) -> None:
        write_whole(self._folder / "history", msgspec.json.encode(self._history))

    def _ask_and_try(self, worker: SandboxedWorker, end: float) -> None:
        (line,), site, turns = self._search.lines, self._site, self._history.turns
        templates = with_changes(site.backend.templates, line.incumbent)
        modules = template_modules(templates, line.subject.ops[0])
        standing = self._history.standing
        brief = Brief(line.subject, site.setting.profile, templates.schedule, standing, line.seconds, modules)
        self._note(f"Asking {self._endpoint.name} for kernels for {line.subject.name}.\n{standing}")
        while True:
            if not turns or turns[-1].status:
                turns.append(_Turn(self._endpoint.model, self._ask(brief, end)))
                self._save()
            worker.deadline = end
            turns[-1].status, turns[-1].detail = self._try(len(turns) - 1, worker)
            self._save()

    def _ask(self, brief: Brief, end: float) -> Reply:
        turns = self._history.turns
        won = next((turn for turn in reversed(turns) if turn.status == "faster"), None)
        best = Round(code_in(won.reply.text), won.verdict) if won else None
        rounds = [Round(turn.reply.text, turn.verdict) for turn in turns]
        while True:
            messages = brief.messages(best, rounds, self._characters)
            try:
                return self._endpoint.chat(messages, end, self._note)
            except TooLongError:
                size = sum(len(message["content"]) for message in messages)
                if (fewer := min(size, self._characters) // 2) < _FEWEST_CHARACTERS:
                    raise
                self._characters = fewer
                self._note(f"The prompt is too long for that model, and is cut to {fewer:,} characters.")

    def _try(self, index: int, worker: SandboxedWorker) -> tuple[Status, str]:
        (line,), turn, path = self._search.lines, self._history.turns[index], self._path(index)
        try:
            write_proposal(path, code_in(turn.reply.text), turn.author)
        except Rejected as error:
            self._note(f"  {line.subject.name}: {path.name}: {error.status} ({error.detail})")
            return error.status, error.detail
        self._search.try_file(line, file := CandidateFile.of(path))
        if line.entries[-1].status == "faster":
            worker.deadline = math.inf  # a winner's last trial is never cut short
            self._search.confirm(line)
        status, detail = line.entries[-1].status, line.entries[-1].detail
        if status == "faster":
            write_whole(self._kept(file), path.read_bytes())
            detail += "".join(f"; {each.ratio:.2f} of the time at {at}" for at, each in line.timings.items())
        elif status == "same" and not detail:
            detail = "it makes no kernel for these ops"
        return status, detail + ("; the reply was cut short" if turn.reply.cut_short else "")

    def _path(self, index: int) -> Path:
        return self._folder / f"round-{index + 1}.py"

    def _files(self) -> dict[int, CandidateFile]:
        """The proposals that have won, by their rounds. Only their trials bear on later ones."""
        won = (i for i, turn in enumerate(self._history.turns) if turn.status == "faster")
        return {index: CandidateFile.of(self._path(index)) for index in won}

    def _kept(self, file: CandidateFile) -> Path:
        """The sandbox cannot see this place, and --restart leaves it."""
        return self._site.store.folder / f"{self._history.subject}.{digest(file.path.read_bytes())}.py"

    def _winner(self) -> Path | None:
        return next((self._kept(file) for file in reversed(self._files().values())), None)
