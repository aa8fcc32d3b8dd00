"""Any text as LaTeX that prints it, with no package and under any font encoding.

pandas escapes only the special characters. It leaves < and | to come out as ¡ and —, and η to
stop pdfLaTeX.
"""

import re
import unicodedata

from auxfed.reports.naming import on_one_line

_MATH = {
    "±": r"\pm", "−": "-", "×": r"\times", "·": r"\cdot", "≤": r"\leq", "≥": r"\geq",
    "≈": r"\approx", "≠": r"\neq", "→": r"\rightarrow", "∞": r"\infty", "∇": r"\nabla",
    "°": r"^\circ", "²": "^2", "³": "^3", "µ": r"\mu", "ε": r"\varepsilon", "ϵ": r"\epsilon",
    "λ": r"\lambda", "Λ": r"\Lambda", "ς": r"\varsigma", "ο": "o", "ℓ": r"\ell",
    "$": r"\$",  # in text, it may come from a bitmap font
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", (rf"\mathrm{{{x}}}" for x in "ABEZHIKMNOPTX"), strict=True)),
}  # fmt: skip
_COMMANDS = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\`{}",
    '"': r"\texttt{\char34}", "–": r"\textendash{}", "—": r"\textemdash{}", "…": r"\dots{}",
    **{character: f"\\{character}" for character in "&%#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # \\ would take them as arguments
    **{character: rf"\ensuremath{{{command}}}" for character, command in _MATH.items()},
}  # fmt: skip
_AS_THEY_ARE = "ßæÆœŒøØłŁı‘’“”£§©"
_ACCENTS = {
    "\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0304": "=", "\u0306": "u",
    "\u0307": ".", "\u0308": '"', "\u030a": "r", "\u030b": "H", "\u030c": "v", "\u0327": "c",
}  # fmt: skip
_GREEK = re.compile(r"GREEK (SMALL|CAPITAL) LETTER ([A-Z]+)")
_LIGATURES = re.compile(r"([-',])(?=\1)")


def escaped(text: str) -> str:
    letters = unicodedata.normalize("NFC", on_one_line(text))
    return _LIGATURES.sub(r"\1{}", "".join(map(_character, letters)))


def _character(character: str) -> str:
    if character in _COMMANDS:
        return _COMMANDS[character]
    if character.isascii() or character in _AS_THEY_ARE:
        return character
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return rf"\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    if "Α" <= character <= "ω" and (greek := _GREEK.fullmatch(unicodedata.name(character, ""))):
        name = greek[2].lower() if greek[1] == "SMALL" else greek[2].title()
        return rf"\ensuremath{{\{name}}}"
    # XeTeX and LuaTeX read any character. pdfTeX would stop, so it prints the character's number.
    return rf"\ifdefined\Umathchar {character}\else{{[U+{ord(character):04X}]}}\fi{{}}"
