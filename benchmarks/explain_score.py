"""Score ``distcompat explain`` on the public messages that explain_score.toml labels.

The messages belong to their authors, so they are not in the repository. Save each one in a folder,
and run ``python benchmarks/explain_score.py FOLDER``. For each file that the folder lacks, the
script prints its name, the thread's address and where in the thread the message is.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from distcompat import explain
from distcompat.explain.known import read_toml

RIGHT, ONLY_THE_MEANING, NO_ANSWER, WRONG = "Right", "Only the meaning", "No answer", "Wrong"


def file_name(address):
    owner, repository, _, number = address.split("/")[-4:]
    return f"{owner}-{repository}-{number}.txt"


def judge(text, label):
    """Return the outcome for one message, and the ids that explain prints in full for it."""
    answers = explain.of_query(text, explain.Stack("", {})).answers
    leading = [one for one in answers if one.line == answers[0].line and one.is_known]
    fitting = [one for one in leading if one.id in label["ids"]]
    said = " ".join(part for one in fitting for part in (one.meaning, one.cure, *one.causes))
    if any(word.lower() in said.lower() for word in label["words"]):
        outcome = RIGHT
    elif any(one.cause_is_proved for one in fitting):
        outcome = WRONG
    elif fitting:
        outcome = ONLY_THE_MEANING
    elif any(one.sure for one in leading):
        outcome = WRONG
    else:
        outcome = NO_ANSWER
    return outcome, [one.id for one in leading]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    labels = read_toml(Path(__file__).with_suffix(".toml"))["message"]
    outcomes, at_first = Counter(), Counter()
    for label in labels:
        file = folder / file_name(label["address"])
        if not file.is_file():
            print(f"Missing {file.name}: {label['address']} {label['where']}")
            continue
        outcome, ids = judge(file.read_text(encoding="utf-8", errors="replace"), label)
        outcomes[outcome] += 1
        at_first[label["scored"]] += 1
        if {outcome, label["scored"]} != {RIGHT}:
            print(f"{outcome} (at first: {label['scored']}): {label['address']}", *ids)
    if not outcomes:
        sys.exit(f"{folder} has none of the messages.")
    print(f"\nScored {outcomes.total()} of {len(labels)} messages.")
    for outcome in (RIGHT, ONLY_THE_MEANING, NO_ANSWER, WRONG):
        print(f"{outcome}: {outcomes[outcome]} (at first: {at_first[outcome]})")


if __name__ == "__main__":
    main()
