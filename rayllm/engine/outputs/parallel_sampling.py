"""Choices that are sampled independently: `n` of them, or the likeliest `n` of `best_of`."""

from hashlib import blake2b

from rayllm.engine.outputs.choice import Choice
from rayllm.engine.outputs.sequence_group import SequenceGroup
from rayllm.engine.request import Delta, Progress, SequenceUpdate


def choice_seed(seed: int | None, index: int) -> int:
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest()) >> 1


class ParallelSampling(SequenceGroup[Choice]):
    def start(self) -> None:
        request, params = self.request, self.request.params
        self.held: dict[int, Choice] = {}  # by index: those that have run ahead of the prompt's logprobs
        self.awaits_prompt_logprobs = params.prompt_logprobs is not None
        for index, progress in enumerate(request.resume or [Progress([], 0)] * params.n):
            if not progress.finished:
                self.launch_choice(index, progress, params.logprobs)

    def launch_choice(self, index: int, progress: Progress, logprobs: int | None) -> None:
        choice = Choice(self.request, index, self.registry.tokenizer)
        choice.resume(progress)
        self.logprobs = logprobs
        # One sequence computes the prompt's logprobs for all.
        prompt_logprobs = None if self.members else self.request.params.prompt_logprobs
        self.run(choice, progress.token_ids, prompt_logprobs)

    def run(self, choice: Choice, generated: list[int], prompt_logprobs: int | None = None) -> None:
        seed = choice_seed(self.request.params.seed, choice.index)
        self.launch(choice, generated, seed=seed, logprobs=self.logprobs, prompt_logprobs=prompt_logprobs)

    def process(self, update: SequenceUpdate) -> list[Delta]:
        choice = self.advance(update)
        is_due = self.request.stream or choice.finish_reason
        if not self.awaits_prompt_logprobs:
            return [self.take(choice)] if is_due else []
        # They go with the first delta, and a sibling may run before the sequence that computes them.
        if is_due:
            self.held[choice.index] = choice
        self.awaits_prompt_logprobs = update.prompt_logprobs is None
        return [] if self.awaits_prompt_logprobs else [*map(self.take, self.held.values())]

    def interrupt(self) -> list[Delta]:
        if self.awaits_prompt_logprobs:
            return super().interrupt()
        choices = [*self.members.values()]
        self.abort()
        for choice in choices:
            choice.finish("abort")
        return [*map(self.take, choices)]

    def advance(self, update: SequenceUpdate) -> Choice:
        self.note_prompt(update)
        choice = self.members[update.id]
        choice.extend(update)
        if choice.finish_reason:
            self.retire(update.id, still_runs=not update.finish_reason)
        elif choice.is_over_budget():  # go on as another sequence, which finds the thought in the prefix cache
            self.retire(update.id, still_runs=not update.finish_reason)
            self.run(choice, choice.close_thought(self.logprobs is not None))
        return choice


class BestOfSampling(ParallelSampling):
    """Sends nothing until all have ended, so a resumed request begins again."""

    def start(self) -> None:
        params = self.request.params
        for index in range(params.candidates):
            self.launch_choice(index, Progress([], 0), params.logprobs or 0)
        self.choices = list(self.members.values())

    def process(self, update: SequenceUpdate) -> list[Delta]:
        self.advance(update)
        if self.members:
            return []
        return self.take_ranked(sorted(self.choices, key=mean_logprob, reverse=True))

    def interrupt(self) -> list[Delta]:
        return SequenceGroup.interrupt(self)


def mean_logprob(choice: Choice) -> float:
    return sum(token.logprob for token in choice.logprobs) / max(len(choice.logprobs), 1)
