"""This module is `flowexec build`, which builds an op library or prints the flags to build one."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

from flowexec.cli.terminal import Parser
from flowexec.plugins import cache, toolchain


def run(parser: Parser, words: list[str]) -> None:
    parser.usage = (
        "%(prog)s SOURCE... [-o LIBRARY] [FLAG...]\n       %(prog)s --cflags [--eigen] | --ldflags"
    )
    parser.epilog = (
        "Any other argument, such as -O0, -Iinclude, -lz or an object file, goes to the compiler."
        " CC and CXX choose the compilers."
    )
    parser.add_argument("-o", "--output", type=Path, metavar="LIBRARY", help="default: SOURCE.so")
    parser.add_argument("--cflags", action="store_true", help="print the flags to compile with")
    parser.add_argument("--ldflags", action="store_true", help="print the flags to link with")
    parser.add_argument("--eigen", action="store_true", help="with --cflags: use the real Eigen")
    options, rest = parser.parse_known_args(words)
    sources, flags = toolchain.split_sources([word for word in rest if word != "--"])
    if options.eigen and not options.cflags:
        parser.error("--eigen goes with --cflags; a build finds out for itself if it needs Eigen")
    if options.cflags or options.ldflags:
        if sources or options.output:
            parser.error("--cflags and --ldflags only print flags, and take no files")
        shown = toolchain.COMPILE_FLAGS if options.cflags else []
        if options.eigen:
            shown = [*shown, *toolchain.eigen_flags()]
        if options.ldflags:
            shown = [*shown, str(cache.runtime_object(flags)), *toolchain.link_flags(flags)]
        print(shlex.join(shown))
    elif sources:
        output = options.output or Path(sources[0].with_suffix(".so").name)
        sys.stderr.write(toolchain.build(sources, output, flags).warnings)
    else:
        parser.error(f"name a source, ending in {' '.join(toolchain.LANGUAGES)}")
