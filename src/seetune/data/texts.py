"""A plain text to examples, in which each of its tokens is a target exactly once."""

from dataclasses import replace

import numpy as np

from seetune.config.schema import USUAL_ROW_TOKENS, RowSettings
from seetune.core.conversation import Conversation, Visual, Warn
from seetune.core.errors import BadRow
from seetune.core.example import Example, Exchange, Passage
from seetune.data import encoding
from seetune.data.box_frames import with_text_boxes
from seetune.families.base import Family

_UNCUT = RowSettings(cutoff_len=2**31)
_NO_LABEL = np.empty(0, np.int32)


def encode_text(row: Conversation, family: Family, settings: RowSettings, warn: Warn) -> list[Example]:
    """Returns the text in pieces of at most `cutoff_len` tokens. They have no label, since nothing is asked.

    Nothing predicts a sequence's first token. So each piece begins with the start token or, if the model has none,
    with the last token of the piece before it.
    """
    if any(isinstance(item, Visual) for item in row.turns[0].content):
        row = with_text_boxes(row, family, settings, warn)
    start, text = family.renderer.render_text(row, warn)
    rendering = start, [Exchange(Passage([]), text, row.turns[0].learn)]
    (whole,) = encoding.encode(row, rendering, family, _UNCUT, warn).sequences
    if whole.media:
        if len(whole) > (limit := encoding.limit_of(family, settings)):
            raise BadRow(
                "overlong_with_media",
                f"the text has {len(whole):,} tokens with its media, and at most {limit:,} fit; it is not split, since "
                "its end would be learned without them; raise cutoff_len, lower image_max_pixels or split it yourself",
            )
        return [Example((whole,), _NO_LABEL)]
    targets = max((settings.cutoff_len or min(USUAL_ROW_TOKENS, family.context)) - 1, 1)
    pieces = []
    for first in range(1, len(whole), targets):
        ids = whole.input_ids[np.r_[0 if start.ids else first - 1, first : min(first + targets, len(whole))]]
        pieces.append(Example((replace(whole, input_ids=ids, learned=np.arange(len(ids)) > 0),), _NO_LABEL))
    return pieces
