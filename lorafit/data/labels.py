"""Columns that say whether a row's reply is a good one. KTO learns from both kinds, and SFT only from the good."""

from lorafit.data.columns import SIDES, Columns
from lorafit.data.row import BadRow, as_text, fold, is_blank

LABELS = ("label", "kto_tag")  # TRL's and LLaMA-Factory's
# In these columns, a word such as `false` or `down` can only be about the reply.
RATINGS = (
    *("kto_tag", "rating", "thumb", "thumbs", "thumbs_up", "vote", "feedback", "user_feedback", "user_rating"),
    *("liked", "approved", "accepted", "desirable", "is_good", "is_correct", "correct", "score", "reward"),
)
GOOD = {"true", "up", "thumbs_up", "upvote", "good", "like", "liked", "desirable", "\N{THUMBS UP SIGN}"}
BAD = {"false", "down", "thumbs_down", "downvote", "bad", "dislike", "disliked", "undesirable", "\N{THUMBS DOWN SIGN}"}
# These may also be a class, or the answer to the question.
MAYBE_GOOD = {"1", "+1", "1.0", "yes", "positive", "correct"}
MAYBE_BAD = {"0", "0.0", "_1", "_1.0", "no", "negative", "incorrect", "wrong"}  # a minus sign is read as `_`
VERDICTS = dict.fromkeys(GOOD | MAYBE_GOOD, True) | dict.fromkeys(BAD | MAYBE_BAD, False)
EXPECTED = "true or false, 1 or 0, or up or down"
USE_DPO = "chosen and rejected are a pair of preferences, which `lorafit dpo` (task=dpo) trains on"
USE_KTO = "`lorafit kto` (task=kto) learns from replies that are labelled good or bad"


def read_label(row: Columns) -> bool:
    """Returns whether the reply is desirable. Raises BadRow if the row does not say."""
    if (name := label_column(row)) is None:
        if all(map(row.name, SIDES)):
            raise BadRow(f"{USE_DPO}; KTO needs one reply and a label")
        raise BadRow(
            f"KTO needs a label, which is {EXPECTED}, but the row has {row.listed()}. "
            f"Name another column with data.columns.label={rating_column(row) or 'MY_COLUMN'}"
        )
    value = row.at(name)
    if (verdict := VERDICTS.get(_word(value))) is None:
        raise BadRow(f"{name} is {'empty' if is_blank(value) else f'{value!r:.50}'}, and should be {EXPECTED}")
    return verdict


def label_column(row: Columns) -> str | None:
    """Without a `label`, a rating will do if it is in words. A 1 there could be one star."""
    in_words = (name for name in RATINGS if _word(row.values.get(name)) in GOOD | BAD)
    return row.name("label", LABELS) or next(in_words, None)


def rating_column(row: Columns) -> str | None:
    """Returns a column that KTO could take its label from."""
    return next((name for name in (*LABELS, *RATINGS) if _word(row.values.get(name)) in VERDICTS), None)


def rated_bad(row: Columns, strict: bool) -> str | None:
    """Returns the column that keeps this row out of SFT, if any. Call it after the row has been encoded.

    Raises BadRow for a value that may or may not be a rating. Without `strict`, only KTO's own true and false count.
    """
    if mapped := row.mapped.get("label"):
        return None if is_blank(row.at(mapped)) or read_label(row) else mapped
    # A `label` is surely about the reply only in KTO's own format.
    is_kto = row.name("completion", ["completion"]) or row.name("messages")
    for name in (name for name in (*RATINGS, "label") if row.name(name, [name]) and name not in row.used):
        word, is_about_reply = _word(row.values[name]), name != "label" or is_kto
        if not strict and not (name in LABELS and is_about_reply and word in ("true", "false")):
            continue
        if word in GOOD or (word in BAD and is_about_reply):
            row.used.add(name)
            if word in BAD:
                return name
        elif word in BAD | MAYBE_BAD or (word == "1" and name in ("label", "rating")):
            if word != _word(row.peek("completion")):
                raise BadRow(
                    f"{name} is {as_text(row.values[name], name):.50}, which may rate the reply or may be a class. "
                    f"To leave out the bad replies, set data.columns.rating={name} (if these are stars, "
                    "remove the low ones from the file); "
                    f"to train on every row, data.ignore_columns=[{name}]. {USE_KTO}"
                )
            row.used.add(name)  # It only repeats the reply.
    return None


def _word(value: object) -> str:
    if is_blank(value) or not isinstance(value, str | int | float) or len(str(value)) > 20:
        return ""
    return fold(str(value)).replace(" ", "_").replace("-", "_")
