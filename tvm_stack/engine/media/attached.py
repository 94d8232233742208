"""A chat's pictures and sounds, from their files to their places among the prompt's tokens."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.modalities import Modality
from tvm_stack.engine.chat.controls import Controls
from tvm_stack.engine.media.item import Media
from tvm_stack.errors import RequestError


class Attached(NamedTuple):
    text: str  # takes the placeholder's place, with the row token once for each row
    item: Media  # without places


class Reader(Protocol):
    """Prepares one modality for one model. Any thread may call it."""

    def check(self, content: Any, field: str) -> None:
        """Refuses what is over a limit, without decoding it."""

    def read(self, content: Any, field: str, salt: str | None) -> Attached:
        """`content` is a file's bytes, or an object from a Python caller.

        Only requests with one `salt` may share work, or its time would tell one what another has sent. None
        shares nothing, and is for counting tokens.
        """


def encode_with(
    attached: Sequence[Attached],
    aliased: str,
    controls: Controls,
    info: MediaInfo,
    limit: float,
) -> tuple[list[int], list[Media]]:
    """The ids of a prompt that has a placeholder for each, and the items with their places.

    The text goes in before tokenizing, as its ends may join what is around it. Past `limit`, both stop short.
    """
    placeholders, row_tokens = info.placeholders, info.row_tokens
    row_ids: dict[int, Modality] = {}
    runs: dict[Modality, list[int]] = {}  # a run of row tokens is tokenized as one
    for modality in dict.fromkeys(each.item.modality for each in attached):
        row_token, texts = row_tokens[modality], [e.text for e in attached if e.item.modality == modality]
        run = re.compile(f"(?:{re.escape(row_token)})+")
        runs[modality] = [len(found) // len(row_token) for text in texts for found in run.findall(text)][::-1]
        row_ids[controls.id_of(row_token)] = modality
        first, *others = aliased.split(controls.aliased(placeholders[modality]))
        if len(others) != len(texts):
            raise _mismatch(placeholders[modality])
        short = (controls.aliased(row_token.join(run.split(text))) for text in texts)
        aliased = first + "".join(map(str.__add__, short, others))

    ids: list[int] = []
    places: dict[Modality, list[int]] = {modality: [] for modality in runs}
    for token in controls.encode(aliased, limit):
        if (found := row_ids.get(token)) is None:
            ids.append(token)
            continue
        if not runs[found]:
            raise _mismatch(row_tokens[found])
        count = runs[found].pop()
        places[found] += range(len(ids), len(ids) + count)
        ids += [token] * count
    if len(ids) > limit:
        return ids, []
    items = []
    for _, item in attached:
        own, places[item.modality] = places[item.modality][: item.rows], places[item.modality][item.rows :]
        if len(own) < item.rows:
            raise _mismatch(row_tokens[item.modality])
        items.append((own[0], replace(item, places=np.array(own, np.int32))))
    return ids, [item for _, item in sorted(items, key=lambda pair: pair[0])]


def after_cut(items: Sequence[Media], kept_from: int, removed: int) -> list[Media]:
    """Those left when a prompt loses so many tokens just before `kept_from`."""
    left = [item for item in items if item.places is not None and item.places[-1] >= kept_from]
    if any(item.places is not None and item.places[0] < kept_from for item in left):
        raise RequestError(
            "truncate_prompt_tokens would cut through a picture or a sound. Remove that, or keep more.",
            "truncate_prompt_tokens",
        )
    return [item.moved(-removed) for item in left]


def _mismatch(token: str) -> RequestError:
    return RequestError(
        f"The chat template does not write {token} as often as these messages need it. "
        "Load the model with its own template.",
        "messages",
    )
