"""Columns that say whether a row's reply is a good one. A bad reply must not be trained on as an example."""

from lorafit.data.columns import Columns
from lorafit.data.row import BadRow, as_text, fold, is_blank

# In these columns, a word such as `false` or `down` can only be about the reply.
RATINGS = (
    *("kto_tag", "rating", "thumb", "thumbs", "thumbs_up", "vote", "feedback", "user_feedback", "user_rating"),
    *("liked", "approved", "accepted", "desirable", "is_good", "is_correct", "correct", "score", "reward"),
)
GOOD = {"true", "up", "thumbs_up", "upvote", "good", "like", "liked", "desirable", "\N{THUMBS UP SIGN}"}
BAD = {"false", "down", "thumbs_down", "downvote", "bad", "dislike", "disliked", "undesirable", "\N{THUMBS DOWN SIGN}"}
# These may as well be a class, or the answer to the question.
MAYBE_GOOD = {"1", "+1", "1.0", "yes", "positive", "correct"}
MAYBE_BAD = {"0", "0.0", "_1", "_1.0", "no", "negative", "incorrect", "wrong"}  # a minus sign is read as `_`


def rated_bad(row: Columns) -> str | None:
    """The column that marks the reply as bad, if any. Call after the row has been encoded.

    Raises BadRow for a value that may or may not be a rating.
    """
    if mapped := row.mapped.get("rating"):
        word = _word(row.at(mapped))
        if word not in {"", *GOOD, *MAYBE_GOOD, *BAD, *MAYBE_BAD}:
            raise BadRow(f"{mapped} is {word:.50}, and a rating should be 1 or 0, true or false, or up or down")
        return mapped if word in BAD | MAYBE_BAD else None
    # Only in KTO's own format is a `label` surely about the reply.
    is_kto = row.name("completion", ["completion"]) or row.name("messages")
    for name in (name for name in (*RATINGS, "label") if row.name(name, [name]) and name not in row.used):
        word, is_plain = _word(row.values[name]), name != "label" or is_kto
        if word in GOOD or (word in BAD and is_plain):
            row.used.add(name)
            if word in BAD:
                return name
        elif word in BAD | MAYBE_BAD or (word == "1" and name in ("label", "rating")):
            if word == _word(row.values.get(fold(row.name("completion") or ""))):
                row.used.add(name)  # it repeats the reply
                continue
            raise BadRow(
                f"{name} is {as_text(row.values[name], name):.50}, which may rate the reply or may be a class. "
                f"To leave out the replies that are rated 0, set data.columns.rating={name}; "
                f"to train on every row, data.ignore_columns=[{name}]"
            )
    return None


def _word(value: object) -> str:
    if is_blank(value) or not isinstance(value, str | int | float) or len(str(value)) > 20:
        return ""
    return fold(str(value)).replace(" ", "_").replace("-", "_")
