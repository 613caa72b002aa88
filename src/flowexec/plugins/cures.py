"""Advice to add to a compiler's words, when they show that a source wants what we do not have."""

from __future__ import annotations

import re

_MISSING_NAME = re.compile(
    r"(?:implicit declaration of function|undeclared (?:function|identifier)|unknown type name"
    r"|undefined reference to|undefined symbol:) [`'\u2018]?(TF_\w+)"
    r"|['\u2018](TF_\w+)['\u2019] (?:was not declared|undeclared|does not name a type)"
)
_MISSING_HEADER = re.compile(
    r"fatal error: '?((?:tensorflow|tsl|xla|absl|third_party|unsupported)/[^\s:']+)"
)
_GUIDE = 'the page "Ops in C and C++" of its manual lists what it has'


def cures_for(words: str) -> list[str]:
    names = dict.fromkeys(first or second for first, second in _MISSING_NAME.findall(words))
    cures = [
        f"flowexec does not provide {header}; {_GUIDE}" for header in _MISSING_HEADER.findall(words)
    ]
    if names:
        cures.append(
            f"flowexec's C API has no {', '.join(names)}, unless an #include is missing; {_GUIDE}"
        )
    elif "undefined reference" in words:
        cures.append("name the source or the library (-l) that defines each undefined reference")
    if re.search(r"-ltensorflow|-l:libtensorflow", words):
        cures.append("leave out TensorFlow's own flags: flowexec links its runtime by itself")
    return cures
