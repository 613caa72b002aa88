"""This module explains compiler errors that show a source needs something that flowexec lacks."""

from __future__ import annotations

import re

_MISSING_NAME = re.compile(
    r"(?:implicit declaration of function|undeclared (?:function|identifier)|unknown type name"
    r"|undefined reference to|undefined symbol:) [`'\u2018]?(TF_\w+)"
    r"|['\u2018](TF_\w+)['\u2019] (?:was not declared|undeclared|does not name a type)"
)
_MISSING_HEADER = re.compile(
    r"^(.*?:\d+)(?::\d+)?: fatal error: '?"
    r"((?:third_party/eigen3|(?:third_party/)?(?:tensorflow|tsl|xla|absl))/[^\s:']+)",
    re.MULTILINE,
)
_REAL_ABSEIL = re.compile(r"(?<!plugins/include)/absl/\S+:\d+:\d+: error")
_SEE_DOCS = 'see "What is left out" in its docs/c-ops.md'
NO_EIGEN = (
    "if the source needs Eigen, install it with `pip install 'flowexec[eigen]'` or `apt install"
    " libeigen3-dev`, or name its folder with -I"
)


def missing_header(output: str) -> str | None:
    """Return one line about the header of TensorFlow's that stopped the compiler, if one did."""
    if match := _MISSING_HEADER.search(output):
        return f"{match[1]} includes {match[2]}, which flowexec does not provide; {_SEE_DOCS}"
    return None


def hints_for(output: str) -> list[str]:
    """Return the lines of advice to put after a compiler's or a linker's output."""
    names = dict.fromkeys(first or second for first, second in _MISSING_NAME.findall(output))
    hints = []
    if names:
        hints.append(
            f"flowexec's C API has no {', '.join(names)}, unless an #include is missing;"
            f" {_SEE_DOCS}"
        )
    elif "undefined reference" in output:
        hints.append("name the source or the library (-l) that defines each undefined reference")
    if _REAL_ABSEIL.search(output):
        hints.append(f"the real Abseil cannot be used beside flowexec's small one; {_SEE_DOCS}")
    if re.search(r"-ltensorflow|-l:libtensorflow", output):
        hints.append("leave out TensorFlow's own flags: flowexec links its runtime by itself")
    return hints
