"""Any text as ASCII that pdflatex sets with its default fonts."""

import unicodedata


def _table(pairs: str) -> dict[str, str]:
    """Each word is a character, then its command."""
    return {word[0]: word[1:] for word in pairs.split()}


GREEK = _table("""
    αalpha βbeta γgamma δdelta εvarepsilon ϵepsilon ζzeta ηeta θtheta ϑvartheta ιiota κkappa λlambda μmu νnu ξxi πpi
    ρrho σsigma ςvarsigma τtau υupsilon φvarphi ϕphi χchi ψpsi ωomega
    ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega
""")
"""The letters that LaTeX has a command for."""

_SYMBOLS = GREEK | _table("""
    ≤le ≥ge ≠ne ≈approx ±pm ×times ·cdot ÷div ∞infty ∂partial ∇nabla ∑sum ∏prod √surd ∈in →to ←gets ⇒Rightarrow
    ‖Vert ⊙odot ⊗otimes ∘circ ℓell ∝propto
""")
_ACCENTS = _table("\u0300` \u0301' \u0302^ \u0303~ \u0304= \u0306u \u0307. \u0308\" \u030ar \u030bH \u030cv \u0327c")
_SPELLINGS = {
    **{symbol: rf"\ensuremath{{\{command}}}" for symbol, command in _SYMBOLS.items()},
    **{c: f"\\{c}" for c in "#%&"},
    **{c: rf"\ensuremath{{{c}}}" for c in "<>|"},
    # In braces, these form no ligature and open no optional argument.
    **{c: f"{{{c}}}" for c in "[]*"},
    **{c: rf"\texttt{{\char{ord(c)}}}" for c in '\\^~"`$_{}'},
    "−": r"\ensuremath{-}",
    "²": r"\textsuperscript{2}",
    "³": r"\textsuperscript{3}",
    "…": r"\ldots{}",
    "–": "{--}",
    "—": "{---}",
    "‘": "{`}",
    "’": "{'}",
    "“": "{``}",
    "”": "{''}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "œ": r"\oe{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
}


def spelled(character: str) -> str:
    """One printable character in text mode. One that the fonts lack is shown by its code point."""
    if character in _SPELLINGS or character.isascii():
        return _SPELLINGS.get(character, character)
    base, *marks = list(unicodedata.normalize("NFKD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{base}}}"
    if base != character and not marks and (base.isascii() or base in _SPELLINGS):
        return spelled(base)
    return f"{{[U+{ord(character):04X}]}}"
