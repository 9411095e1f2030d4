"""Turn a conversation into a document in the quickest way that is sure to give what its template would."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

import msgspec

from streampack.core.records import BadRecord
from streampack.core.tokens import divide_up
from streampack.objectives.chat import runs
from streampack.objectives.chat.document import Written, to_document
from streampack.objectives.chat.habits import PROBING_TOOLS, probing_call
from streampack.objectives.chat.hollow import TRACE, Hollower, Irregular, Opening, Opens, blank
from streampack.objectives.chat.layouts import Conversation
from streampack.objectives.chat.masking import Masked
from streampack.objectives.chat.messages import Message
from streampack.objectives.chat.runs import Run
from streampack.objectives.chat.skeleton import RenderedSkeleton, Seeker, WatchedSkeleton, with_json_blanks
from streampack.objectives.chat.watch import Watcher
from streampack.objectives.chat.writer import Learnt, Writer
from streampack.tokenize import Tokenizer

TrainOn = Literal["assistant", "last", "all"]

_KEPT_SKELETONS = 4096
_USUAL_SHAPE_BYTES = 2048  # a longer one counts for several skeletons
_MOST_PLAIN_MESSAGES = 64
_MOST_OTHER_MESSAGES = 24  # longer ones are seldom alike, and a skeleton costs more than one conversation does
_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
_WITH_TOOLS = Conversation([_QUESTION, _ANSWER], variables={"tools": PROBING_TOOLS})
_WITH_A_CALL = Conversation([_QUESTION, probing_call({"key": "value"})])


class _Skeletons(NamedTuple):
    watched: WatchedSkeleton | None = None
    rendered: RenderedSkeleton | None = None


class _Shape(NamedTuple):
    """All that a skeleton depends on."""

    hollow_json: bytes  # the messages and the variables
    num_blanks: int
    unlearnt: frozenset[int]
    num_prompts: int


class Scribe:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any], train_on: TrainOn) -> None:
        self.writer = Writer(source, tokenizer, variables)
        self._watcher = Watcher(self.writer.template)
        self._train_on = train_on
        self._stripping = {token: sides for token, sides in tokenizer.stripping.items() if any(sides)}
        self._plain = lru_cache(_KEPT_SKELETONS)(self._plain_skeletons)
        self._others: dict[_Shape, WatchedSkeleton | None] = {}
        self._seen_once: set[_Shape] = set()
        self._num_kept = 0
        self._seeker = lru_cache(64)(lambda sought: Seeker([*self.writer.tokens, *sought]))
        self._opens = Opens(self._least_opening(_WITH_TOOLS, "tools"), self._least_opening(_WITH_A_CALL, "arguments"))

    def _least_opening(self, probe: Conversation, part: str) -> Opening:
        enough = (opening for opening in Opening if self._if_regular(probe, Opens(**{part: opening})) is not None)
        return next(enough, Opening.SEALED)

    def document(self, conversation: Conversation) -> Written | None:
        """None if it has nothing to learn."""
        if conversation.roles and (found := self._if_plain(conversation)) is not None:
            return found
        # Where each record has tools of its own, a skeleton that keeps them would never be used again.
        waits = self._opens.tools is Opening.KEPT and "tools" in conversation.variables
        if (found := self._if_regular(conversation, self._opens, waits)) is not None:
            return found
        learnt = self._learnt(conversation.messages, conversation.unlearnt, conversation.num_prompts)
        try:
            return to_document(self.runs(conversation.messages, conversation.variables, learnt)) if learnt else None
        except BadRecord:
            # The slow way's checks are rougher, and whether a record is bad must not depend on those before it.
            if waits and (found := self._if_regular(conversation, self._opens)) is not None:
                return found
            raise

    def runs(self, messages: list[Message], variables: dict[str, Any], learnt: Learnt) -> list[Run]:
        """The slow way, which takes any conversation."""
        found, _ = self.writer.write(self.writer.in_its_form(messages), variables, learnt)
        return self._stripped(found)

    def _stripped(self, found: list[Run]) -> list[Run]:
        return runs.stripped(found, self._stripping) if self._stripping else found

    def _learnt(self, messages: list[Message], unlearnt: frozenset[int], num_prompts: int) -> Learnt | None:
        learns_all = self._train_on == "all"
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if self._train_on == "last":
            turns = turns[-1:]
        first = 0 if learns_all else num_prompts
        turns = [number for number in turns if number >= first and number not in unlearnt]
        return Learnt(tuple(turns), learns_all) if turns or (learns_all and messages) else None

    def _if_plain(self, conversation: Conversation) -> Written | None:
        contents = conversation.contents
        if len(contents) > _MOST_PLAIN_MESSAGES:
            return None
        watched, rendered = self._plain(conversation.roles, conversation.unlearnt, conversation.num_prompts)
        if watched is not None and (found := watched.vouched_for(contents, are_texts=True)) is not None:
            return found
        if rendered is None or self.writer.has_tokens("".join(contents)):
            return None
        fitting = rendered.fitting(contents, self.writer.template.render(conversation.messages, {}))
        return None if fitting is None else to_document(self._stripped(fitting))

    def _plain_skeletons(self, roles: tuple[str, ...], unlearnt: frozenset[int], num_prompts: int) -> _Skeletons:
        messages = [{"role": role, "content": blank(number)} for number, role in enumerate(roles)]
        learnt = self._learnt(messages, unlearnt, num_prompts)
        if learnt is None:
            return _Skeletons()
        try:
            text = self.writer.template.render(messages, {})
            hollow, masked = self.writer.write(self.writer.in_its_form(messages), {}, learnt)
        except BadRecord:
            return _Skeletons()
        return _Skeletons(self._watched(hollow, masked, {}, len(roles)), RenderedSkeleton(hollow, text))

    def _if_regular(self, conversation: Conversation, opens: Opens, waits: bool = False) -> Written | None:
        """If it `waits`, a shape gets its skeleton when it comes for the second time."""
        if len(conversation.messages) > _MOST_OTHER_MESSAGES:
            return None
        hollower = Hollower(opens)
        try:
            messages = hollower.messages(self.writer.in_its_form(conversation.messages))
            hollow = msgspec.json.encode([messages, hollower.variables(conversation.variables)])
            shape = _Shape(hollow, len(hollower.values), conversation.unlearnt, conversation.num_prompts)
            watched = self._others.get(shape) or self._if_new(shape, waits)
            return None if watched is None else watched.vouched_for(hollower.values, are_texts=False)
        except Irregular, BadRecord, AttributeError, TypeError, ValueError:  # the slow way will say what is wrong
            return None

    def _if_new(self, shape: _Shape, waits: bool) -> WatchedSkeleton | None:
        if shape in self._others:
            return self._others.get(shape)
        self._num_kept += divide_up(len(shape.hollow_json), _USUAL_SHAPE_BYTES)
        if self._num_kept > _KEPT_SKELETONS:
            self._others, self._seen_once, self._num_kept = {}, set(), 0
        if waits and shape not in self._seen_once:
            self._seen_once.add(shape)
            return None
        watched = self._others[shape] = self._other_skeleton(shape)
        return watched

    def _other_skeleton(self, shape: _Shape) -> WatchedSkeleton | None:
        messages, variables = msgspec.json.decode(shape.hollow_json)
        learnt = self._learnt(messages, shape.unlearnt, shape.num_prompts)
        if learnt is None or self.writer.has_tokens(msgspec.json.encode(variables).decode()):
            return None
        try:
            hollow, masked = self.writer.write(messages, variables, learnt)
        except BadRecord:
            return None
        # Where a blank parts from the generation prompt, its value might go on with it.
        initials = "".join(own for place, own in masked.unmatched.items() if TRACE.match(masked.text, place))
        return self._watched(hollow, masked, variables, shape.num_blanks, initials)

    def _watched(
        self, hollow: list[Run], masked: Masked, variables: dict[str, Any], num_blanks: int, initials: str = ""
    ) -> WatchedSkeleton | None:
        findings = self._watcher.watch(masked.messages, variables, num_blanks)
        if findings is None:
            return None
        with_blanks = with_json_blanks(hollow, self.writer.template.render(masked.messages, variables), findings)
        if with_blanks is None:
            return None
        if self._stripping:
            findings.trims.add(("strip", None))
        doubtful = self._seeker(frozenset(findings.sought))
        return WatchedSkeleton(self._stripped(with_blanks), findings, doubtful, initials)
