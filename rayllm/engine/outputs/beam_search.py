"""Beam search, by transformers' rules. Each beam asks the engine for one token, and shares its cache."""

from dataclasses import dataclass

from rayllm.engine.outputs.choice import Choice
from rayllm.engine.outputs.sequence_group import SequenceGroup
from rayllm.engine.params import LEAST_LOGPROB
from rayllm.engine.request import Delta, SequenceUpdate
from rayllm.engine.step import TokenLogprobs


@dataclass(frozen=True)
class Beam:
    logprobs: tuple[TokenLogprobs, ...] = ()
    logprob: float = 0.0
    is_answering: bool = False  # known to be past its thought

    @property
    def tokens(self) -> list[int]:
        return [token.token_id for token in self.logprobs]


@dataclass(frozen=True)
class Candidate:
    """A beam with the token of some rank after it."""

    beam: Beam
    top: TokenLogprobs
    rank: int

    @property
    def logprob(self) -> float:
        return self.beam.logprob + self.top.top_logprobs[self.rank]

    def grow(self, alternatives: int) -> Beam:
        ids = self.top.top_ids
        logprobs = self.top.top_logprobs
        rank = self.rank
        top = TokenLogprobs(ids[rank], logprobs[rank], rank + 1, ids[:alternatives], logprobs[:alternatives])
        return Beam((*self.beam.logprobs, top), self.logprob, self.beam.is_answering)


class BeamSearch(SequenceGroup[Beam]):
    """Sends nothing until the search has ended, so a resumed request begins again."""

    def start(self) -> None:
        self.width = self.request.params.candidates
        self.finished: list[Beam] = []
        self.advance([Beam()])

    def advance(self, beams: list[Beam]) -> None:
        params = self.request.params
        self.results: dict[int, tuple[Beam, TokenLogprobs]] = {}
        # Enough that `width` go on even if every end token is among them.
        wanted = max(self.width + max(self.width, len(self.end_token_ids)), params.logprobs or 0)
        for beam in beams:
            self.launch(
                beam,
                beam.tokens,
                max_tokens=len(beam.logprobs) + 1,
                min_tokens=min(params.min_tokens, len(beam.logprobs) + 1),
                temperature=0.0,
                logprobs=wanted,
                prompt_logprobs=None if beam.logprobs else params.prompt_logprobs,
            )

    def process(self, update: SequenceUpdate) -> list[Delta]:
        assert update.logprobs
        self.note_prompt(update)
        self.results[update.id] = self.retire(update.id, still_runs=False), update.logprobs[0]
        if self.members:
            return []
        running = self.select()
        if running and not self.is_settled(running[0]):
            self.advance(running)
            return []
        return self.take_ranked([self.to_choice(beam) for beam in self.finished])

    def select(self) -> list[Beam]:
        """Gives the beams that go on, and files those that end."""
        candidates = [
            Candidate(beam, top, rank)
            for _, (beam, top) in sorted(self.results.items())
            for rank, logprob in enumerate(top.top_logprobs)
            if logprob > LEAST_LOGPROB or rank == 0
        ]
        running: list[Beam] = []
        for rank, candidate in enumerate(sorted(candidates, key=lambda one: -one.logprob)):
            beam = candidate.grow(self.request.params.logprobs or 0)
            if not self.has_ended(beam):
                running.append(self.within_budget(beam))
            elif rank < self.width:
                self.finished.append(beam)
            if len(running) == self.width:
                break
        self.finished = sorted(self.finished, key=self.score, reverse=True)[: self.width]
        return running

    def within_budget(self, beam: Beam) -> Beam:
        """Closes a thought that has used its budget."""
        budget = self.request.params.thinking_token_budget
        if budget is None or len(beam.logprobs) < budget or beam.is_answering:
            return beam
        choice = Choice(self.request, 0, self.registry.tokenizer)
        choice.extend(SequenceUpdate(0, beam.tokens, logprobs=list(beam.logprobs)), within_budget=False)
        if choice.is_over_budget():
            choice.close_thought(logprobs=True)
        is_answering = choice.thought is None or choice.thought.state in ("closed", "over")
        return Beam(tuple(choice.logprobs), beam.logprob, is_answering)

    def has_ended(self, beam: Beam) -> bool:
        params = self.request.params
        if beam.logprobs[-1].token_id in self.end_token_ids or len(beam.logprobs) == params.max_tokens:
            return True
        return bool(params.stop) and self.to_choice(beam).finish_reason == "stop"

    def score(self, beam: Beam, length: int | None = None) -> float:
        return beam.logprob / (length or len(beam.logprobs)) ** self.request.params.length_penalty

    def is_settled(self, best_running: Beam) -> bool:
        params = self.request.params
        if len(self.finished) < self.width:
            return False
        may_gain = params.early_stopping == "never" and params.length_penalty > 0
        best_possible = self.score(best_running, params.max_tokens if may_gain else None)
        return params.early_stopping is True or best_possible <= self.score(self.finished[-1])

    def to_choice(self, beam: Beam) -> Choice:
        choice = Choice(self.request, 0, self.registry.tokenizer)
        stopped = beam.tokens[-1] in self.end_token_ids
        update = SequenceUpdate(0, beam.tokens, "stop" if stopped else "length", 0, list(beam.logprobs))
        choice.extend(update, within_budget=False)
        return choice
