"""Taking secrets out of text that distcompat quotes, such as an error or a line of a log.

A secret is known by its label (``--hf-token X``), by its look (``hf_...``, a long random word), or
by being the value of one of this process's variables. Every pattern takes linear time.
"""

import functools
import os
import re
from collections.abc import Iterable, Mapping

HIDDEN = "***"
_SHORTEST = 6

# The patterns stay strings until they are needed, since every job imports this module.
_SURE_NAME = (
    r"pass(?:word|wd|phrase|code)s?|secrets?|credentials?|creds|authorization|cookies?|bearer|jwt"
    r"|(?:api|access|secret|private|account|client|license|subscription|auth)[ _-]?keys?"
    r"|(?:api|access|auth|hf|session|refresh|security)[ _-]?tokens?"
)
# torch's and the tokenizers' own messages use these words for harmless things.
_DOUBTFUL_NAME = r"token|key|auth|signature|(?<![a-z])(?:pass|pwd|pw|pat|sig|pin|otp)"
_HARMLESS_PREFIX = (
    r"(?<![a-z])(?:eos|bos|pad|unk|sep|cls|mask|cc|per|dispatch|store|forward|backward)[_-]?$"
)
_SUFFIX = r"\d\d?|value|b64|base(?:64)?|hash|read|write|prod|dev"
# The value may be on the next line, unless that starts with a name of its own.
_TO_THE_NEXT_LINE = (
    r"(?:[\\(]|[|>][+-]?)?[ \t]{0,40}\r?\n\s{0,80}(?=\S)"
    r"""(?!["']?[\w.-]{1,80}["']?:\s|(?-i:[A-Z_][A-Z\d_]{0,80})=|--)"""
)
# SECRET_KEY_ID holds a secret, and token_id does not.
_NAME = rf"(?:(?P<sure>{_SURE_NAME})(?:[_-]?id)?|{_DOUBTFUL_NAME})(?:[_-]?(?:{_SUFFIX}))?"
_LABEL = (
    rf"(?i){_NAME}"
    r"""(?:(?P<assigns>(?:\\{0,3}["']\]?)?[ \t]{0,40}(?:=>|:=|=(?!=)|:(?!:))[ \t]{0,40}"""
    r"""|\\{0,3}["'],\s{0,40}(?=b?\\{0,3}["'])|>(?=\s{0,80}[^<\s]{1,300}\s{0,80}</)|%3D"""
    r"""|["']?\r?\n[ \t]{0,80}value:[ \t]{0,40})"""  # A variable in a Kubernetes manifest.
    r"|[ \t]{1,40}(?:(?:is|was|provided|given|used):?(?:[ \t]|(?=\r?\n)))?|(?=\r?\n))"
    rf"(?:{_TO_THE_NEXT_LINE})?"
)
_VALUE = (
    r"""(?s)[bru]?(?P<quote>\\{0,3}["'`])(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\n]))*)"""
    r"|[(\[](?P<listed>[^\n)\]]*)"
    r"|(?P<bare>(?i:(?:basic|bearer|token|negotiate|ntlm|apikey) +)?\S+)"
)
_NO_VALUE = r"(?i)none|null|true|false|\W*|\$\{?\w+\}?"
_LOOKS = (
    r"(?s)(?<=PRIVATE KEY-----)(?:(?!-----END).){16,}"
    r"|(?<![A-Za-z\d])(?:(?:hf|gh[pousr]|npm|gsk)_[A-Za-z\d]{12,}|A[KS]IA[A-Z\d]{12,}"
    r"|(?:github_pat_|glpat-|sk-|[sr]k_(?:live|test)_|xox[a-z]-|eyJ|AIza|ya29\.|pypi-AgE|nvapi-"
    r"|wandb_v1_)[\w.-]{12,})"
    r"|(?<![\w/+.])(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])(?:[a-z\d]{32,}|[A-Z\d]{32,})(?![\w/])"
)
# What stays before the secret is the first group.
_LOGINS = (
    r"""((?<![^\s'"=(])[\w.-]+:)[^\s:@/]+(?=@\w)""",
    r"""((?<![\w-])(?:-u|--user)(?:[ =]|', ')['"]?[\w.@-]+:)[^\s'"]+""",
    r"""(\b(?:login|sshpass|mysql)\b[^\n]{0,80}?[ '"]-p(?: |', ')?['"]?)[^\s'"]+""",
)


def clean(text: str, known: Iterable[str] = ()) -> str:
    """Return ``text`` with ``***`` in the place of each secret. ``known`` are further secrets."""
    for secret in sorted({*known, *_secrets_of(os.environ)}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = re.sub(r"(?<=://)\S+", _without_login, text)
    text = re.sub(_LOOKS, HIDDEN, text)
    for pattern in _LOGINS:
        text = re.sub(pattern, rf"\1{HIDDEN}", text)
    return re.sub(r"(?a)[\w+/-]{20,}", _without_random_words, _without_labelled(text))


def _secrets_of(env: Mapping[str, str]) -> list[str]:
    values = (env.get(name, "") for name in list(env) if _names_a_secret(name))
    # A plain word is left alone: every message that happened to use it would lose it.
    return [v for v in values if len(v) >= _SHORTEST and not re.fullmatch("[a-z]{,9}", v)]


@functools.lru_cache(maxsize=1024)
def _names_a_secret(variable: str) -> bool:
    pattern = rf"(?i)(?:(?:{_SURE_NAME})(?:_?id)?|(?<=.)(?:{_DOUBTFUL_NAME}))$"
    return re.search(pattern, variable) is not None


def _without_login(url: re.Match[str]) -> str:
    """Hide a URL's login. It ends at the last ``@``, since a password may hold ``@`` or ``/``."""
    login, at, rest = url[0].rpartition("@")
    is_a_path = "/" in login and ":" not in login and "@" not in login.partition("/")[0]
    return f"{HIDDEN}@{rest}" if at and not is_a_path else url[0]


def _without_labelled(text: str) -> str:
    parts, done = [], 0
    values = re.compile(_VALUE)
    for label in re.finditer(_LABEL, text):
        if label.start() < done:
            continue
        if not _is_plain(label) and not _has_a_secrets_look(text[label.end() : label.end() + 80]):
            continue
        if (value := values.match(text, label.end())) is None:
            continue
        start, end = value.span(value.lastgroup or 0)
        if value["bare"]:
            end = _end_of_bare(label, start, end)
        is_empty = re.fullmatch(_NO_VALUE, text[start:end])
        parts += [text[done:start], text[start:end] if is_empty else HIDDEN]
        done = end
    return "".join([*parts, text[done:]])


def _is_plain(label: re.Match[str]) -> bool:
    """Whether the label alone says that a secret follows, whatever that looks like."""
    before = label.string[max(0, label.start() - 40) : label.start()]
    prefix = re.split(r"[^\w-]", before)[-1]
    if not label["sure"] and re.search(_HARMLESS_PREFIX, prefix, re.I):
        return False
    if not label["assigns"]:
        return prefix.startswith("-") and not label.string.startswith("-", label.end())
    is_in_a_sentence = not prefix and label["assigns"].startswith(":")
    is_a_dicts_key = not prefix and label[0].lower().startswith(("key'", 'key"'))
    return bool(label["sure"]) or not (is_in_a_sentence or is_a_dicts_key)


def _has_a_secrets_look(text: str) -> bool:
    """Whether it starts with a word of letters and digits, unlike a parameter's or a key's name."""
    word = re.split(r"""[\s"'`,;)]|\.$|\.\s""", text.lstrip("\"'`"))[0]
    is_a_name = re.fullmatch(r"[a-z\d]*[./_:-][a-z\d./_:-]*|.*[(\[].*", word) is not None
    is_mixed = re.search(r"\d", word) and re.search("[A-Za-z]", word)
    return len(word) >= _SHORTEST and bool(is_mixed) and not is_a_name


def _end_of_bare(label: re.Match[str], start: int, end: int) -> int:
    """Where a value with no quotes ends. Most end with their word, less its closing marks."""
    text = label.string
    has_spaces = re.search("(?i)cookie|phrase", label[0]) or text.startswith("Digest", start)
    if has_spaces and label["assigns"]:
        newline = text.find("\n", end)
        return len(text) if newline < 0 else newline
    return start + len(text[start:end].rstrip("\"'`,;.)]}"))


def _without_random_words(run: re.Match[str]) -> str:
    if run[0].startswith("_Z"):  # A C++ symbol, which a message about a bad build needs.
        return run[0]
    if _is_random(run[0]) and len(run[0]) >= 32:  # Base64 has + and /, or - and _.
        return HIDDEN
    return re.sub(r"[A-Za-z\d]{20,}", lambda w: HIDDEN if _is_random(w[0]) else w[0], run[0])


def _is_random(text: str) -> bool:
    """Whether it mixes both cases, and less than half of it reads as words."""
    in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{3,}|[A-Z]{4,}", text)))
    rarer_case = min(sum(map(str.isupper, text)), sum(map(str.islower, text)))
    return in_words < len(text) / 2 and rarer_case > len(text) / 8
