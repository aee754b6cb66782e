"""Formula text to syntax trees, within stated limits, and errors that point into the text."""

import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

from lark import Lark, Token, Tree
from lark.exceptions import UnexpectedCharacters, UnexpectedToken

from ...errors import FormulaError, FormulaWarning, Place
from ..builder.expressions import SPLIT_HINT, Invalid
from ..builder.formulas import KEYWORDS
from . import hints

MAX_CHARACTERS = 100_000
MAX_STATEMENTS = 500
MAX_STATEMENT_TOKENS = 2_000
MAX_DEPTH = 40
"""Of brackets and operations. Later stages recurse over expressions, several frames to a level."""

_CLOSERS = {"(": ")", "[": "]"}
_ENDS_A_VALUE = ("NAME", "NUMBER", "ELLIPSIS", "RPAR", "RSQB")
_LATEX = re.compile(r"\\[^\s#]|\$|(?<=[_^])\{")
_GRAMMAR = Lark.open("grammar.lark", rel_to=__file__, parser="lalr", lexer="basic", propagate_positions=True)

Syntax = Tree[Token]


@dataclass
class Source:
    file: str
    text: str
    comments: dict[int, str] = field(default_factory=dict)
    """By line, once the text is parsed."""

    def __post_init__(self) -> None:
        self.text = unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", self.text.removeprefix("\ufeff")))

    def place(self, line: int, column: int) -> Place:
        lines = self.text.split("\n", line)
        return Place(self.file, line, column, lines[line - 1] if line <= len(lines) else "")

    def place_of(self, at: Syntax | Token) -> Place:
        position = at.meta if isinstance(at, Tree) else at
        return self.place(position.line or 1, position.column or 1)

    def error(self, at: Syntax | Token, cause: str, hint: str = "") -> FormulaError:
        return FormulaError(cause, self.place_of(at), hint)

    def warn(self, at: Syntax | Token, doubt: str) -> None:
        place = self.place_of(at)
        message = f"{place.file}:{place.line}:{place.column}: {doubt}"
        warnings.warn_explicit(message, FormulaWarning, place.file, place.line, module=__name__)

    @contextmanager
    def blaming(self, at: Syntax | Token) -> Iterator[None]:
        """What the builder refuses in the block is an error at this place."""
        try:
            yield
        except Invalid as invalid:
            raise self.error(at, invalid.cause, invalid.hint) from None


def statements(source: Source, *, claims_only: bool = False) -> list[Syntax]:
    """Parse the text. With `claims_only`, a statement that is no let is a claim, with that word or without."""
    if len(source.text) > MAX_CHARACTERS:
        raise FormulaError(f"the formula is longer than {MAX_CHARACTERS:,} characters", Place(source.file, 1, 1, ""))
    parser = _GRAMMAR.parse_interactive()
    previous = None
    try:
        for token in _in_context(_tokens(source), claims_only):
            parser.feed_token(token)
            previous = token
        tree = parser.feed_eof(previous)  # type: ignore[no-untyped-call]
    except UnexpectedCharacters as error:
        raise _stray(source, error.line, error.column, error.char) from None
    except UnexpectedToken as error:
        raise _unexpected(source, error.token, previous, error.expected) from None
    found = [child for child in tree.children if isinstance(child, Tree)]
    if len(found) > MAX_STATEMENTS:
        raise source.error(found[MAX_STATEMENTS], f"the formula has more than {MAX_STATEMENTS} statements")
    for statement in found:
        level = [statement]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in node.children if isinstance(child, Tree)]
        if level:
            raise _too_deep(source, level[0])
    return found


def _tokens(source: Source) -> list[Token]:
    """The tokens, without comments, and without line ends inside brackets."""
    tokens: list[Token] = []
    open_brackets: list[Token] = []
    length = 0
    for token in _GRAMMAR.lex(source.text + "\n"):
        if token.type == "COMMENT":
            source.comments[token.line or 1] = token.lstrip("#").strip()
            continue
        if token.type == "NEWLINE" and open_brackets:
            continue
        if token.type == "NAME" and not token.isidentifier():
            offset = next(n for n in range(len(token)) if not token[: n + 1].isidentifier())
            raise _stray(source, token.line or 1, (token.column or 1) + offset, token[offset])
        if token.value in _CLOSERS:
            open_brackets.append(token)
            if len(open_brackets) > MAX_DEPTH:
                raise _too_deep(source, token)
        elif token.value in _CLOSERS.values():
            if not open_brackets:
                raise source.error(token, f"this '{token}' closes nothing")
            opener = open_brackets.pop()
            if _CLOSERS[opener.value] != token.value:
                raise source.error(token, f"this '{token}' does not match the '{opener}' on line {opener.line}")
        length = 0 if token.type == "NEWLINE" else length + 1
        if length > MAX_STATEMENT_TOKENS and not open_brackets:
            raise source.error(token, f"the statement has more than {MAX_STATEMENT_TOKENS:,} tokens", SPLIT_HINT)
        tokens.append(token)
    if open_brackets:
        raise source.error(open_brackets[-1], f"this '{open_brackets[-1]}' is never closed")
    return tokens


def _in_context(tokens: list[Token], claims_only: bool) -> list[Token]:
    """`let` and `and` are words of the language only where no name could stand, and a claim runs on at an `=`."""
    found: list[Token] = []
    opener = ""
    for token, following in pairwise([*tokens, tokens[-1]]):
        if token.type == "EQUAL" and opener == "CLAIM":
            while found[-1].type == "NEWLINE":
                found.pop()
        previous = found[-1].type if found else "NEWLINE"
        if token.value == "and" and previous in _ENDS_A_VALUE:
            token = token.update("AND")
        elif previous == "NEWLINE" != token.type:
            if token.value == "let" and following.type == "NAME":
                token = token.update("LET")
            opener = token.type
            if claims_only and opener not in ("LET", "CLAIM"):
                found.append(token.update(opener := "CLAIM", "claim"))
        found.append(token)
    return found


def _too_deep(source: Source, at: Syntax | Token) -> FormulaError:
    return source.error(at, f"the expression is nested more than {MAX_DEPTH} deep", SPLIT_HINT)


def _stray(source: Source, line: int, column: int, character: str) -> FormulaError:
    name = unicodedata.name(character, f"U+{ord(character):04X}").lower()
    place = source.place(line, column)
    if _LATEX.match(place.text, column - 1):
        return FormulaError("LaTeX is not read", place, hints.LATEX)
    shown = f"'{character}' ({name})" if character.isprintable() else name
    return FormulaError(f"unexpected character {shown}", place, hints.CHARACTERS.get(character, ""))


def _unexpected(source: Source, token: Token, previous: Token | None, expected: set[str]) -> FormulaError:
    follows_keyword = previous is not None and previous.value in KEYWORDS and token.value in ("[", "=")
    if follows_keyword or (token.value in KEYWORDS and "NAME" in expected):
        keyword = previous if previous is not None and follows_keyword else token
        return source.error(keyword, f"{keyword} is a keyword, and cannot be used as a name")
    if token.type == "NEWLINE":
        return source.error(token, "the statement is not finished", "A statement continues only inside open brackets.")
    hint = ""
    if token.value == "==" and "EQUAL" in expected:
        hint = "A definition takes a single =."
    elif token.value in ("if", "else"):
        hint = "A choice is written where(test, a, b)."
    elif token.value == "for":
        hint = "An index needs no for: write y[i] = x[i], or sum(i, x[i])."
    elif previous is not None and (previous.value == "not" or hints.reduction_in(previous)):
        hint = hints.for_function(previous)
    elif token.value == "[" and previous is not None and previous.value in "])":
        hint = "Only an array takes subscripts, and all in one pair of brackets: x[i, j]."
    elif token.value == "/":
        hint = "Whole-number division is floor(i / 2)."
    elif token.value == "=" and previous is not None and previous.value in ("axis", "dim", "keepdim", "keepdims"):
        hint = "There are no keyword arguments: a reduction names its index, as in sum(j, x[i, j])."
    elif token.value == "=":
        is_first = previous is None or previous.type == "NEWLINE"
        hint = "Only a claim continues at an =." if is_first else "A test of equality is written ==."
    elif token.type in ("NAME", "NUMBER", "LPAR") and "TIMES" in expected:
        hint = "Is an operator or a comma missing? A product needs its *."
    elif "EQUAL" in expected:
        hint = "A statement starts with input, data, index, noise, const, assume, output, let or claim, or is a = b."
    return source.error(token, f"unexpected '{token}'", hint)
